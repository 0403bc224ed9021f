#pragma once

namespace isograd {

/// Lives from the start of a backward pass until it has ended, or its failure has been handled.
class OpenPass {
 public:
  OpenPass();
  OpenPass(const OpenPass&) = delete;
  OpenPass& operator=(const OpenPass&) = delete;
  ~OpenPass();

  /// Local. On an accelerator, autograd's thread may abort the step only after `backward()` has
  /// thrown on the caller's. This keeps the caller's next collective behind those of the abort. It
  /// does nothing inside a pass, and waits at most a second, since a pass may be another caller's.
  static void await_all();
};

}  // namespace isograd

#pragma once

#include <isograd/error.h>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace isograd {

/// When an aborted step's gradients are cleared.
enum class Clearing : std::uint8_t {
  Now,
  /// For autograd's own thread, when `backward()` may have returned to code that uses them.
  AtTheNextPass,
};

/// Throws the exception that is being handled again, in a form that keeps its class on its way to
/// the caller of `backward()`. Null if it needs none.
using Rethrow = void (*)();

/// Runs `action`, for code that autograd has called.
template <typename Action>
void in_hook(Rethrow rethrow, Action action) {
  try {
    action();
  } catch (const Error&) {
    if (rethrow != nullptr) {
      rethrow();
    }
    throw;
  }
}

/// The message of the `StepAbortedError` for a pass that threw on these ranks of the job.
std::string describe_abort(const std::vector<int>& ranks);

/// Something with work to do when a backward pass ends.
class BackwardListener {
 public:
  virtual ~BackwardListener() = default;
  /// The outermost backward pass is about to return. If this throws, it has ended its own step.
  virtual void finish_backward() = 0;
  /// A backward pass threw, or another listener did. Must neither block nor throw.
  virtual void abort_backward(Clearing clearing) noexcept = 0;
};

/// A listener's place among those of the process.
///
/// The listeners of one pass finish in the order of their enrolment, which is the same on all
/// ranks. A failure aborts every listener of the process once, whether or not the pass had reached
/// it, so that ranks which got to different points stay in step.
class Enrolment {
 public:
  explicit Enrolment(std::weak_ptr<BackwardListener> listener);
  Enrolment(const Enrolment&) = delete;
  Enrolment& operator=(const Enrolment&) = delete;
  ~Enrolment();

  /// All that are enrolled, in order.
  static std::vector<std::shared_ptr<BackwardListener>> listeners();

  /// For whoever learns of another rank's failure, and then throws.
  static void abort_all();

  /// For a hook: has the listener told how the running pass ends. Cheap to repeat.
  void follow_current_backward();
  /// For a listener that has learnt of a failure outside a pass.
  void abort_the_others() const;

 private:
  std::uint64_t id_;
  int followed_task_ = -1;
};

}  // namespace isograd

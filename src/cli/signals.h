#pragma once

#include <sys/types.h>

#include <csignal>
#include <map>
#include <optional>
#include <string>

#include "cli/spawn.h"

namespace isograd::cli {

struct Signal {
  int number = 0;
  /// For SIGCHLD, the child.
  pid_t sender = 0;
  /// Whether a key at the terminal caused it, so that the whole process group got it.
  bool from_keyboard = false;
};

/// Whether the signal asks the job to stop.
[[nodiscard]] bool is_stop_signal(int number);

/// For example "SIGSEGV".
std::string signal_name(int number);

/// While it lives, the stop signals, SIGCHLD, SIGWINCH and SIGPIPE are queued instead of acted on.
/// A stop signal that the caller ignores stays ignored. At most one may exist.
class SignalQueue {
 public:
  SignalQueue();
  SignalQueue(const SignalQueue&) = delete;
  SignalQueue& operator=(const SignalQueue&) = delete;
  ~SignalQueue();

  /// Readable while a signal is queued.
  [[nodiscard]] int descriptor() const { return pipe_.read.get(); }
  /// The oldest signal, if there is one. Does not block.
  [[nodiscard]] std::optional<Signal> pop() const;

 private:
  Pipe pipe_;
  std::map<int, struct sigaction> previous_;
};

}  // namespace isograd::cli

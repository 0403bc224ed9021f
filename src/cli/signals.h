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

/// Tells the supervisor that its guardian has died. Nothing else sends it to a launcher.
inline constexpr int kOrphanedSignal = SIGVTALRM;

/// Whether the signal asks the job to stop.
[[nodiscard]] bool is_stop_signal(int number);
/// Whether it is SIGUSR1 or SIGUSR2, which are only passed on.
[[nodiscard]] bool is_user_signal(int number);

/// These are false for a process that has ended.
[[nodiscard]] bool has_handler_for(pid_t process, int number);
[[nodiscard]] bool uses_should_stop(pid_t process);

/// For example "SIGSEGV".
std::string signal_name(int number);

/// While it lives, the signals above, SIGCHLD, SIGWINCH and SIGPIPE are queued instead of acted on.
/// A stop or user signal that the caller ignores stays ignored. At most one may exist.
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

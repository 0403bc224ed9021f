#pragma once

#include <pthread.h>

#include <csignal>
#include <ctime>

namespace isograd {

/// While this lives, a write to a closed socket is an error and not a SIGPIPE, which would kill the
/// process. That holds for this thread, and permanently for the threads that it starts meanwhile.
///
/// Gloo and LibTorch's store count on the program to ignore that signal, as Python does.
class QuietPipes {
 public:
  QuietPipes() {
    ::sigemptyset(&pipe_);
    ::sigaddset(&pipe_, SIGPIPE);
    ::pthread_sigmask(SIG_BLOCK, &pipe_, &before_);
  }
  QuietPipes(const QuietPipes&) = delete;
  QuietPipes& operator=(const QuietPipes&) = delete;
  ~QuietPipes() {
    if (::sigismember(&before_, SIGPIPE) == 0) {
      // A signal that was raised meanwhile would be delivered on unblocking.
      const timespec at_once{};
      ::sigtimedwait(&pipe_, nullptr, &at_once);
      ::pthread_sigmask(SIG_UNBLOCK, &pipe_, nullptr);
    }
  }

 private:
  sigset_t pipe_{};
  sigset_t before_{};
};

}  // namespace isograd

#include "base/stop_request.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <tuple>

#include "base/descriptor.h"

namespace isograd {
namespace {

// These hold process ids, so that a forked child does not take its parent's state for its own.
std::atomic<pid_t> listener{0};
std::atomic<pid_t> signalled{0};

struct sigaction before_sigterm;
struct sigaction before_sigusr1;

bool has_handler(const struct sigaction& action) {
  return action.sa_handler != SIG_DFL && action.sa_handler != SIG_IGN;
}

void note_request(int number, siginfo_t* info, void* context) {
  const struct sigaction& before = number == SIGTERM ? before_sigterm : before_sigusr1;
  const pid_t self = ::getpid();
  signalled = self;
  if (has_handler(before)) {
    (before.sa_flags & SA_SIGINFO) != 0 ? before.sa_sigaction(number, info, context)
                                        : before.sa_handler(number);
  } else if (number == SIGTERM && self != listener) {
    // A forked child must still end on SIGTERM, which is how a pool stops its workers.
    ::sigaction(number, &before, nullptr);
    std::ignore = ::raise(number);
  }
}

void install_handler(int number, struct sigaction& before) {
  struct sigaction action = {};
  ::sigaction(number, nullptr, &action);
  if (action.sa_sigaction == note_request) {
    return;
  }
  before = action;
  // The program's own handler may count on interrupting a system call.
  action.sa_flags = SA_SIGINFO | (has_handler(before) ? before.sa_flags & SA_RESTART : SA_RESTART);
  action.sa_sigaction = note_request;
  ::sigaction(number, &action, nullptr);
}

}  // namespace

bool has_stop_request() {
  const pid_t self = ::getpid();
  if (listener != self) {
    static std::mutex mutex;
    const std::scoped_lock lock(mutex);
    if (listener.exchange(self) != self) {
      install_handler(SIGTERM, before_sigterm);
      install_handler(SIGUSR1, before_sigusr1);
      if (::memfd_create(kStopHandlerMark, MFD_CLOEXEC) < 0) {
        throw_system_error("tell the launcher that this process uses should_stop");
      }
    }
  }
  return signalled == self;
}

}  // namespace isograd

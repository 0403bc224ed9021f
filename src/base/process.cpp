#include "base/process.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <map>
#include <mutex>
#include <set>

namespace isograd {
namespace {

std::atomic<std::uint64_t> forks{0};

struct ProcessState {
  std::mutex mutex;
  std::condition_variable finished;
  std::set<int> sockets;
  std::map<std::uint64_t, std::function<void()>> actions;
  std::uint64_t last_id = 0;
  std::uint64_t running = 0;
};

ProcessState& process_state();

void after_fork_in_child() {
  ProcessState& state = process_state();
  ++forks;
  // The descriptors are redirected and not closed, because inherited objects still hold their
  // numbers.
  const int null = ::open("/dev/null", O_RDWR | O_CLOEXEC);
  for (const int socket : state.sockets) {
    ::dup3(null, socket, O_CLOEXEC);
  }
  ::close(null);
  state.sockets.clear();
  state.actions.clear();
  state.mutex.unlock();
}

/// Never destroyed, because the destructors of static objects may still use it.
ProcessState& process_state() {
  static ProcessState* const state = [] {
    ::pthread_atfork([] { process_state().mutex.lock(); }, [] { process_state().mutex.unlock(); },
                     after_fork_in_child);
    static_cast<void>(std::atexit(AtExit::run_all));
    return new ProcessState;
  }();
  return *state;
}

}  // namespace

Origin::Origin() : forks_((process_state(), forks.load())) {}

bool Origin::is_this_process() const {
  return forks_ == forks.load(std::memory_order_relaxed);
}

HiddenFromChildren::HiddenFromChildren(int socket) : socket_(socket) {
  ::fcntl(socket, F_SETFD, FD_CLOEXEC);
  const std::scoped_lock lock(process_state().mutex);
  process_state().sockets.insert(socket);
}

HiddenFromChildren::~HiddenFromChildren() {
  const std::scoped_lock lock(process_state().mutex);
  process_state().sockets.erase(socket_);
}

AtExit::AtExit(std::function<void()> action) {
  const std::scoped_lock lock(process_state().mutex);
  id_ = ++process_state().last_id;
  process_state().actions.emplace(id_, std::move(action));
}

AtExit::~AtExit() {
  ProcessState& state = process_state();
  std::unique_lock lock(state.mutex);
  state.finished.wait(lock, [&] { return state.running != id_; });
  state.actions.erase(id_);
}

void AtExit::run_all() {
  ProcessState& state = process_state();
  std::unique_lock lock(state.mutex);
  while (!state.actions.empty()) {
    auto last = state.actions.extract(std::prev(state.actions.end()));
    state.running = last.key();
    lock.unlock();
    last.mapped()();
    lock.lock();
    state.running = 0;
    state.finished.notify_all();
  }
}

}  // namespace isograd

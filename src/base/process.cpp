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

struct Registry {
  std::mutex mutex;
  std::condition_variable finished;
  std::set<int> sockets;
  std::map<std::uint64_t, std::function<void()>> actions;
  std::uint64_t last_id = 0;
  std::uint64_t running = 0;
};

Registry& registry();

void after_fork_in_child() {
  Registry& state = registry();
  ++forks;
  // The numbers stay taken, because the inherited objects still name them.
  const int null = ::open("/dev/null", O_RDWR | O_CLOEXEC);
  for (const int socket : state.sockets) {
    ::dup3(null, socket, O_CLOEXEC);
  }
  ::close(null);
  state.sockets.clear();
  state.actions.clear();
  state.mutex.unlock();
}

/// Never destroyed: objects with static storage may outlive it.
Registry& registry() {
  static Registry* const state = [] {
    ::pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                     after_fork_in_child);
    static_cast<void>(std::atexit(AtExit::run_all));
    return new Registry;
  }();
  return *state;
}

}  // namespace

Origin::Origin() : forks_((registry(), forks.load())) {}

bool Origin::is_this_process() const {
  return forks_ == forks.load(std::memory_order_relaxed);
}

HiddenFromChildren::HiddenFromChildren(int socket) : socket_(socket) {
  ::fcntl(socket, F_SETFD, FD_CLOEXEC);
  const std::scoped_lock lock(registry().mutex);
  registry().sockets.insert(socket);
}

HiddenFromChildren::~HiddenFromChildren() {
  const std::scoped_lock lock(registry().mutex);
  registry().sockets.erase(socket_);
}

AtExit::AtExit(std::function<void()> action) {
  const std::scoped_lock lock(registry().mutex);
  id_ = ++registry().last_id;
  registry().actions.emplace(id_, std::move(action));
}

AtExit::~AtExit() {
  Registry& state = registry();
  std::unique_lock lock(state.mutex);
  state.finished.wait(lock, [&] { return state.running != id_; });
  state.actions.erase(id_);
}

void AtExit::run_all() {
  Registry& state = registry();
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

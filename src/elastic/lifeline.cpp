#include "elastic/lifeline.h"

#include <pthread.h>
#include <sys/shm.h>

#include <cerrno>
#include <cstdint>
#include <ctime>
#include <filesystem>
#include <utility>

#include "base/hash.h"
#include "base/text.h"
#include "base/threads.h"

namespace isograd::elastic {

struct Lifeline::Shared {
  /// See `stamp_of`.
  std::uint64_t stamp;
  pthread_mutex_t mutex;
};

namespace {

constexpr long kNanosecondsPerSecond = 1'000'000'000;
/// A wait for a mutex cannot be cancelled, so it ends this often.
constexpr long kWaitNanoseconds = 50'000'000;

/// A segment's number may be another's in another container, or later on. A mutex names its owner
/// by thread id, so it serves only within one namespace of process ids.
std::uint64_t stamp_of(const std::string& token) {
  std::error_code ignored;
  const std::string all =
      token + std::filesystem::read_symlink("/proc/self/ns/pid", ignored).string();
  return hash_of_bytes(all.data(), all.size());
}

/// System V's segments can be found by a number, and yet vanish with their last process.
std::shared_ptr<void> map_segment(int segment) {
  void* const address = ::shmat(segment, nullptr, 0);
  if (reinterpret_cast<std::intptr_t>(address) == -1) {
    return nullptr;
  }
  return {address, ::shmdt};
}

/// Returns what `pthread_mutex_lock` does, or `ETIMEDOUT`, and leaves the mutex unlocked.
int await_release(pthread_mutex_t& mutex) {
  timespec end{};
  ::clock_gettime(CLOCK_MONOTONIC, &end);
  end.tv_nsec += kWaitNanoseconds;
  end.tv_sec += end.tv_nsec / kNanosecondsPerSecond;
  end.tv_nsec %= kNanosecondsPerSecond;
  const int result = ::pthread_mutex_clocklock(&mutex, CLOCK_MONOTONIC, &end);
  if (result == 0 || result == EOWNERDEAD) {
    ::pthread_mutex_unlock(&mutex);
  }
  return result;
}

}  // namespace

Lifeline::Lifeline() {
  const int segment = ::shmget(IPC_PRIVATE, sizeof(Shared), 0600);
  own_ = std::static_pointer_cast<Shared>(map_segment(segment));
  ::shmctl(segment, IPC_RMID, nullptr);
  if (!own_) {
    return;
  }
  name_ = {segment, random_token()};
  own_->stamp = stamp_of(name_.token);
  pthread_mutexattr_t attributes;
  ::pthread_mutexattr_init(&attributes);
  ::pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
  ::pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  ::pthread_mutex_init(&own_->mutex, &attributes);
  ::pthread_mutexattr_destroy(&attributes);

  // A mutex belongs to a thread, and the caller's may end before the process does.
  thread_ = start_thread([this] {
    ::pthread_mutex_lock(&own_->mutex);
    run();
    ::pthread_mutex_unlock(&own_->mutex);
  });
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return is_held_; });
}

Lifeline::~Lifeline() {
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) {
    thread_.join();
  }
}

std::shared_ptr<Lifeline::Shared> Lifeline::attach(const Name& name) {
  shmid_ds status{};
  if (::shmctl(name.segment, IPC_STAT, &status) != 0 || status.shm_segsz != sizeof(Shared)) {
    return nullptr;
  }
  const auto shared = std::static_pointer_cast<Shared>(map_segment(name.segment));
  return shared && shared->stamp == stamp_of(name.token) ? shared : nullptr;
}

void Lifeline::watch(const Name& other, std::function<void()> on_death) {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(watched_name_, other) != other) {
    watched_ = attach(other);
    on_death_ = std::move(on_death);
    changed_.notify_all();
  }
}

void Lifeline::run() {
  std::unique_lock lock(mutex_);
  is_held_ = true;
  changed_.notify_all();
  while (true) {
    changed_.wait(lock, [&] { return is_closing_ || watched_; });
    if (is_closing_) {
      return;
    }
    const std::shared_ptr<Shared> other = watched_;
    const std::function<void()> on_death = on_death_;
    lock.unlock();
    const int result = await_release(other->mutex);
    // The second means that another watcher has seen the first.
    if (result == EOWNERDEAD || result == ENOTRECOVERABLE) {
      on_death();
    }
    lock.lock();
    if (result != ETIMEDOUT && watched_ == other) {
      watched_.reset();
    }
  }
}

}  // namespace isograd::elastic

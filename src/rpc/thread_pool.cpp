#include "rpc/thread_pool.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "job/wait.h"

namespace isograd::rpc {
namespace {

struct RunningTask {
  ThreadPool* pool = nullptr;
  std::uint32_t depth = 0;
  bool has_permit = false;
};

thread_local RunningTask this_task;

}  // namespace

void ThreadPool::post(std::uint32_t depth, std::function<void()> task) {
  std::unique_lock lock(mutex_);
  if (stopped_) {
    lock.unlock();
    task();
    return;
  }
  queue_.emplace(depth, std::move(task));
  dispatch();
}

bool ThreadPool::is_idle() {
  const std::scoped_lock lock(mutex_);
  return under_way_ == 0 && queue_.empty();
}

void ThreadPool::grow_if_stalled() {
  const std::scoped_lock lock(mutex_);
  const bool is_stalled = !std::exchange(has_progressed_, queue_.empty()) && !queue_.empty();
  permits_ = is_stalled ? 2 * std::max(permits_held_, usual_permits_) : usual_permits_;
  dispatch();
}

void ThreadPool::dispatch() {
  while (!queue_.empty() && permits_held_ < permits_ &&
         (queue_.begin()->first > 0 || under_way_ < permits_ + kWaitingLimit)) {
    if (idle_.empty()) {
      PoolThread& pooled = threads_.emplace_back();
      try {
        pooled.thread = std::thread([this, &pooled] { work(pooled); });
      } catch (const std::system_error&) {
        // No thread can be started, so the task waits for an existing one.
        threads_.pop_back();
        return;
      }
      idle_.push_back(&pooled);
    }
    PoolThread& pooled = *idle_.back();
    idle_.pop_back();
    auto next = queue_.extract(queue_.begin());
    pooled.depth = next.key();
    pooled.task = std::move(next.mapped());
    ++permits_held_;
    ++under_way_;
    pooled.woken.notify_one();
  }
}

void ThreadPool::work(PoolThread& pooled) {
  Wait::mark_background_thread();
  std::unique_lock lock(mutex_);
  while (true) {
    pooled.woken.wait(lock, [&] { return pooled.task || stopped_; });
    if (!pooled.task) {
      return;
    }
    this_task = {this, pooled.depth, true};
    // The task is also destroyed without the lock, because its destructor may need Python's lock.
    std::function<void()> task = std::exchange(pooled.task, nullptr);
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    permits_held_ -= std::exchange(this_task, {}).has_permit ? 1 : 0;
    --under_way_;
    has_progressed_ = true;
    idle_.push_back(&pooled);
    dispatch();
    finished_.notify_all();
  }
}

void ThreadPool::stop(Queued queued) {
  release_permit();
  decltype(queue_) dropped;
  std::unique_lock lock(mutex_);
  if (queued == Queued::Finished) {
    finished_.wait(lock, [&] { return under_way_ == (this_task.pool == this ? 1 : 0); });
  }
  dropped.swap(queue_);
  if (std::exchange(stopped_, true)) {
    return;
  }
  lock.unlock();
  dropped.clear();
  for (PoolThread& pooled : threads_) {
    pooled.woken.notify_one();
    // A task stops its own pool only on the way out of the process.
    pooled.thread.get_id() == std::this_thread::get_id() ? pooled.thread.detach()
                                                         : pooled.thread.join();
  }
}

std::optional<std::uint32_t> ThreadPool::depth() {
  return this_task.pool != nullptr ? std::optional(this_task.depth) : std::nullopt;
}

void ThreadPool::release_permit() {
  if (std::exchange(this_task.has_permit, false)) {
    const std::scoped_lock lock(this_task.pool->mutex_);
    --this_task.pool->permits_held_;
    this_task.pool->dispatch();
  }
}

}  // namespace isograd::rpc

#include "rpc/pool.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "job/wait.h"

namespace isograd::rpc {
namespace {

struct Seat {
  Pool* pool = nullptr;
  std::uint32_t depth = 0;
  bool has_place = false;
};

thread_local Seat seat;

}  // namespace

void Pool::post(std::uint32_t depth, std::function<void()> task) {
  std::unique_lock lock(mutex_);
  if (stopped_) {
    lock.unlock();
    task();
    return;
  }
  queue_.emplace(depth, std::move(task));
  dispatch();
}

bool Pool::is_idle() {
  const std::scoped_lock lock(mutex_);
  return under_way_ == 0 && queue_.empty();
}

void Pool::widen_if_stalled() {
  const std::scoped_lock lock(mutex_);
  const bool is_stalled = !std::exchange(has_moved_, queue_.empty()) && !queue_.empty();
  places_ = is_stalled ? 2 * std::max(placed_, usual_places_) : usual_places_;
  dispatch();
}

void Pool::dispatch() {
  while (!queue_.empty() && placed_ < places_ &&
         (queue_.begin()->first > 0 || under_way_ < places_ + kWaitingLimit)) {
    if (idle_.empty()) {
      Worker& worker = workers_.emplace_back();
      try {
        worker.thread = std::thread([this, &worker] { work(worker); });
      } catch (const std::system_error&) {
        // The task waits for one of the threads that there are.
        workers_.pop_back();
        return;
      }
      idle_.push_back(&worker);
    }
    Worker& worker = *idle_.back();
    idle_.pop_back();
    auto next = queue_.extract(queue_.begin());
    worker.depth = next.key();
    worker.task = std::move(next.mapped());
    ++placed_;
    ++under_way_;
    worker.woken.notify_one();
  }
}

void Pool::work(Worker& worker) {
  Wait::mark_background_thread();
  std::unique_lock lock(mutex_);
  while (true) {
    worker.woken.wait(lock, [&] { return worker.task || stopped_; });
    if (!worker.task) {
      return;
    }
    seat = {this, worker.depth, true};
    // Unlocked also while it is destroyed, which may need Python's lock.
    std::function<void()> task = std::exchange(worker.task, nullptr);
    lock.unlock();
    task();
    task = nullptr;
    lock.lock();
    placed_ -= std::exchange(seat, {}).has_place ? 1 : 0;
    --under_way_;
    has_moved_ = true;
    idle_.push_back(&worker);
    dispatch();
    finished_.notify_all();
  }
}

void Pool::stop(Queued queued) {
  step_aside();
  decltype(queue_) dropped;
  std::unique_lock lock(mutex_);
  if (queued == Queued::Run) {
    finished_.wait(lock, [&] { return under_way_ == (seat.pool == this ? 1 : 0); });
  }
  dropped.swap(queue_);
  if (std::exchange(stopped_, true)) {
    return;
  }
  lock.unlock();
  dropped.clear();
  for (Worker& worker : workers_) {
    worker.woken.notify_one();
    // A task stops its own pool only on the way out of the process.
    worker.thread.get_id() == std::this_thread::get_id() ? worker.thread.detach()
                                                         : worker.thread.join();
  }
}

std::optional<std::uint32_t> Pool::depth() {
  return seat.pool != nullptr ? std::optional(seat.depth) : std::nullopt;
}

void Pool::step_aside() {
  if (std::exchange(seat.has_place, false)) {
    const std::scoped_lock lock(seat.pool->mutex_);
    --seat.pool->placed_;
    seat.pool->dispatch();
  }
}

}  // namespace isograd::rpc

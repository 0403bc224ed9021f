#include "gradients/gradient_pool.h"

#include <pthread.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "comm/communicator.h"
#include "comm/transients.h"
#include "compat/autograd.h"
#include "compat/cpu_allocator.h"

namespace isograd {
namespace {

struct ActivePools {
  std::mutex mutex;
  std::vector<GradientPool*> open;
  GradientPool* last_closed = nullptr;
  /// The first of autograd's tasks that has asked for memory since then.
  std::optional<int> next_task;
};

/// Never destroyed, because the allocator may be used until the process ends. A forked child starts
/// afresh, since a thread of its parent may have held the mutex.
ActivePools& active_pools() {
  static ActivePools* const instance = [] {
    ::pthread_atfork(nullptr, nullptr, [] { std::construct_at(&active_pools()); });
    return new ActivePools;
  }();
  return *instance;
}

}  // namespace

GradientPool::Bounds GradientPool::bounds_for(const BucketState& state, std::size_t bucket_bytes) {
  const std::size_t outsize = outsize_threshold(state.model_bytes());
  // Sharded gradients take turns.
  const std::size_t for_sharded = std::max(2 * bucket_bytes, state.model_bytes() / 8);
  Bounds bounds;
  std::size_t whole_bytes = 0;
  std::size_t sharded_bytes = 0;
  std::size_t largest = 0;
  for (std::size_t index = 0; index < state.parameters.size(); ++index) {
    const std::size_t bytes = state.parameters[index].nbytes();
    const bool is_sharded = state.gradients[index].shards.has_value();
    if (!state.parameters[index].is_cpu() || bytes < TensorPool::kSmallest) {
      continue;
    }
    if (is_sharded && bytes > outsize) {
      bounds.outsizes.insert(bytes);
    } else if (is_sharded || state.may_adopt(index)) {
      bounds.sizes.insert(bytes);
      (is_sharded ? sharded_bytes : whole_bytes) += Arena::footprint(bytes);
      largest = std::max(largest, Arena::footprint(bytes));
    }
  }
  // Autograd needs more while it adds one gradient to another.
  bounds.capacity = whole_bytes + std::min(sharded_bytes, for_sharded) + (2 * largest);
  return bounds;
}

GradientPool::GradientPool(const BucketState& state, std::size_t bucket_bytes)
    : bounds_(bounds_for(state, bucket_bytes)), pool_(*state.shard_comm(), bounds_.capacity) {
  close();
  if (pool_.is_enabled()) {
    set_allocation_hook(&allocate);
  }
}

GradientPool::~GradientPool() {
  if (ActivePools& pools = active_pools(); pool_.is_enabled()) {
    const std::scoped_lock lock(pools.mutex);
    std::erase(pools.open, this);
    pools.last_closed = pools.last_closed == this ? nullptr : pools.last_closed;
  }
}

void GradientPool::open() {
  drop_fork_copies();
  if (ActivePools& pools = active_pools(); pool_.is_enabled()) {
    const std::scoped_lock lock(pools.mutex);
    std::erase(pools.open, this);
    pools.open.push_back(this);
  }
}

void GradientPool::close() {
  if (ActivePools& pools = active_pools(); pool_.is_enabled()) {
    const std::scoped_lock lock(pools.mutex);
    std::erase(pools.open, this);
    pools.last_closed = this;
    pools.next_task.reset();
  }
}

void* GradientPool::allocate(std::size_t bytes) {
  const int task = bytes < TensorPool::kSmallest ? kNoTask : current_task();
  ActivePools& pools = active_pools();
  if (task == kNoTask) {
    return nullptr;
  }
  const auto from = [&](const GradientPool* each) {
    return each != nullptr && each->bounds_.sizes.contains(bytes) ? each->pool_.allocate(bytes)
                                                                  : nullptr;
  };
  const std::scoped_lock lock(pools.mutex);
  for (const GradientPool* each : pools.open) {
    if (void* data = from(each)) {
      return data;
    }
    if (each->bounds_.outsizes.contains(bytes)) {
      release_idle_pages();
      release_freed_memory();
    }
  }
  pools.next_task = pools.next_task.value_or(task);
  return pools.open.empty() && pools.next_task == task ? from(pools.last_closed) : nullptr;
}

}  // namespace isograd

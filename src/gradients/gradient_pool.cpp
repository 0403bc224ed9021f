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

std::size_t bytes_of(const std::vector<at::Tensor>& tensors) {
  std::size_t bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    bytes += tensor.nbytes();
  }
  return bytes;
}

}  // namespace

GradientPool::Bounds GradientPool::bounds_for(const std::vector<at::Tensor>& parameters,
                                              std::size_t model_bytes,
                                              c10::function_ref<Gradient(std::size_t)> kind_of,
                                              std::size_t bucket_bytes) {
  const std::size_t outsize = outsize_threshold(model_bytes);
  // Sharded gradients take turns.
  const std::size_t for_sharded = std::max(2 * bucket_bytes, model_bytes / 8);
  Bounds bounds;
  std::size_t whole_bytes = 0;
  std::size_t sharded_bytes = 0;
  std::size_t largest = 0;
  for (std::size_t index = 0; index < parameters.size(); ++index) {
    const std::size_t bytes = parameters[index].nbytes();
    const bool is_sharded = kind_of(index) == Gradient::Sharded;
    if (!parameters[index].is_cpu() || bytes < TensorPool::kSmallest) {
      continue;
    }
    if (is_sharded && bytes > outsize) {
      bounds.outsizes.insert(bytes);
    } else if (kind_of(index) != Gradient::Copied) {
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
    : GradientPool(*state.shard_comm(), bounds_for(
                                            state.parameters, state.model_bytes(),
                                            [&](std::size_t index) {
                                              if (state.gradients[index].shards) {
                                                return Gradient::Sharded;
                                              }
                                              return state.may_adopt(index) ? Gradient::Adopted
                                                                            : Gradient::Copied;
                                            },
                                            bucket_bytes)) {}

GradientPool::GradientPool(const Communicator& comm, const std::vector<at::Tensor>& parameters,
                           std::size_t bucket_bytes)
    : GradientPool(comm, bounds_for(
                             parameters, bytes_of(parameters),
                             [](std::size_t) { return Gradient::Sharded; }, bucket_bytes)) {}

GradientPool::GradientPool(const Communicator& comm, Bounds bounds)
    : bounds_(std::move(bounds)), pool_(comm, bounds_.capacity) {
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

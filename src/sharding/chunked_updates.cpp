#include "sharding/chunked_updates.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <deque>

#include "sharding/partitioner.h"

namespace isograd {

void ChunkedUpdates::defer(LocalOptimizer& local, const ParamShard& shard,
                           const ParamShard::Weights& weights) {
  // From this size on, a slice would have left the cache between its update and its sending.
  constexpr std::size_t kLongSliceBytes = std::size_t{256} << 10;
  // Several threads need long runs of elements, and gain more than the cache does.
  if (weights.whole.defined() && shard.slice().defined() && !shard.has_master() &&
      weights.own.is_cpu() && weights.own.nbytes() >= kLongSliceBytes &&
      at::get_num_threads() == 1) {
    if (LocalOptimizer::ChunkedUpdate update = local.defer(shard.slice())) {
      updates_.emplace(id_of(weights.own), std::move(update));
    }
  }
}

Producer ChunkedUpdates::producer_for(const ShardBatch& batch) const {
  struct Pending {
    const LocalOptimizer::ChunkedUpdate* update;
    /// Where the slice starts among all elements that this rank sends.
    std::int64_t start;
    std::int64_t size;
    std::int64_t done = 0;
  };
  if (updates_.empty()) {
    return nullptr;
  }
  std::deque<Pending> pending;
  std::int64_t start = 0;
  for (const TensorShard& shard : batch.shards) {
    if (const auto found = updates_.find(id_of(shard.own)); found != updates_.end()) {
      pending.push_back({&found->second, start, shard.own.numel()});
    }
    start += shard.own.defined() ? shard.own.numel() : 0;
  }
  return [pending = std::move(pending)](std::int64_t needed) mutable {
    while (!pending.empty() && pending.front().start + pending.front().done < needed) {
      auto& [update, first, size, done] = pending.front();
      const std::int64_t vectors = ((std::min(needed - first, size) - 1) / kVectorElements) + 1;
      const std::int64_t end = std::min(vectors * kVectorElements, size);
      (*update)(std::exchange(done, end), end);
      if (end == size) {
        pending.pop_front();
      }
    }
  };
}

}  // namespace isograd

#include "comm/range_copy.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "comm/coalesced.h"
#include "device/batches.h"
#include "device/tensors.h"

namespace isograd {
namespace {

/// The most that a rank sends or receives in one all-to-all, unless a single range is larger.
constexpr std::int64_t kPackedBytes = std::int64_t{32} << 20;

using Copies = std::vector<const RangeCopy*>;

/// In shared memory this is an all-gather of which each rank reads only what is meant for it.
void copy_unpacked(const CallScope& scope, const Copies& copies) {
  const int rank = scope.info().rank;
  ShardBatch batch{.dtype = copies.front()->options.dtype().toScalarType()};
  for (const RangeCopy* copy : copies) {
    batch.shards.push_back({{copy->count, copy->count, copy->from},
                            copy->to == rank ? copy->target : at::Tensor(),
                            copy->from == rank ? copy->source : at::Tensor()});
  }
  all_gather_coalesced(scope, batch);
}

void copy_packed(const CallScope& scope, const Copies& copies) {
  const GroupInfo& info = scope.info();
  std::vector<std::int64_t> sent(info.size());
  std::vector<std::int64_t> received(info.size());
  for (const RangeCopy* copy : copies) {
    sent[copy->to] += copy->from == info.rank ? copy->count : 0;
    received[copy->from] += copy->to == info.rank ? copy->count : 0;
  }
  const auto buffer_for = [&](const std::vector<std::int64_t>& counts) {
    return at::empty({std::reduce(counts.begin(), counts.end())}, copies.front()->options);
  };
  // Gives the parts of a buffer in turn, for each of the other ranks.
  const auto parts_of = [](const at::Tensor& buffer, std::vector<std::int64_t> starts) {
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), std::int64_t{0});
    return [=](int rank, const at::Tensor& like) mutable {
      return flat_view(buffer, std::exchange(starts[rank], starts[rank] + like.numel()),
                       like.sizes());
    };
  };
  const at::Tensor input = buffer_for(sent);
  const at::Tensor output = buffer_for(received);
  CopyBatch batch;
  auto next_input = parts_of(input, sent);
  for (const RangeCopy* copy : copies) {
    if (copy->from == info.rank) {
      batch.add(next_input(copy->to, copy->source), copy->source);
    }
  }
  batch.finish();
  scope.perform(Operation::all_to_all(info, output, input, received, sent));
  auto next_output = parts_of(output, received);
  for (const RangeCopy* copy : copies) {
    if (copy->to == info.rank) {
      batch.add(copy->target, next_output(copy->from, copy->target));
    }
  }
  batch.finish();
}

void copy_in_batches(const CallScope& scope, const Copies& copies) {
  Copies batch;
  std::vector<std::int64_t> sent(scope.info().size());
  std::vector<std::int64_t> received(scope.info().size());
  for (const RangeCopy* copy : copies) {
    const auto bytes = static_cast<std::int64_t>(copy->count * copy->options.dtype().itemsize());
    if (!batch.empty() && std::max(sent[copy->from], received[copy->to]) + bytes > kPackedBytes) {
      copy_packed(scope, std::exchange(batch, {}));
      std::ranges::fill(sent, 0);
      std::ranges::fill(received, 0);
    }
    batch.push_back(copy);
    sent[copy->from] += bytes;
    received[copy->to] += bytes;
  }
  copy_packed(scope, batch);
}

}  // namespace

void copy_ranges(const CallScope& scope, std::span<const RangeCopy> copies) {
  const int rank = scope.info().rank;
  std::map<std::pair<c10::DeviceType, at::ScalarType>, Copies> kinds;
  for (const RangeCopy& copy : copies) {
    TORCH_CHECK((copy.from != rank || copy.source.numel() == copy.count) &&
                    (copy.to != rank || copy.target.numel() == copy.count),
                "A tensor of ", copy.count, " elements was resized while in use.");
    if (copy.from != copy.to && copy.count > 0) {
      kinds[{copy.options.device().type(), copy.options.dtype().toScalarType()}].push_back(&copy);
    } else if (copy.to == rank && copy.count > 0 &&
               copy.target.const_data_ptr() != copy.source.const_data_ptr()) {
      copy_values(copy.target, flat_view(copy.source, 0, copy.target.sizes()));
    }
  }
  for (const auto& [kind, alike] : kinds) {
    kind.first == c10::kCPU&& scope.piecewise() != nullptr ? copy_unpacked(scope, alike)
                                                           : copy_in_batches(scope, alike);
  }
}

}  // namespace isograd

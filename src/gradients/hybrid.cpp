#include "gradients/hybrid.h"

#include <ATen/ops/cat.h>

#include <vector>

#include "comm/communicator.h"
#include "device/batches.h"
#include "device/tensors.h"

namespace isograd {
namespace {

/// Smaller ranges are packed into buffers of about this size, and larger ones sent where they lie.
constexpr std::size_t kPackedBytes = std::size_t{4} << 20;

void average(const CallScope& scope, const std::vector<at::Tensor>& flat_ranges) {
  const at::Tensor packed = flat_ranges.size() == 1 ? flat_ranges.front() : at::cat(flat_ranges);
  scope.perform(Operation::all_reduce(packed, ReduceOp::Average));
  if (flat_ranges.size() > 1) {
    CopyBatch copies;
    std::int64_t offset = 0;
    for (const at::Tensor& range : flat_ranges) {
      copies.add(range, flat_view(packed, offset, range.sizes()));
      offset += range.numel();
    }
    copies.finish();
  }
}

}  // namespace

void average_copies(Communicator& copies, std::span<const at::Tensor> ranges) {
  std::vector<std::vector<at::Tensor>> batches;
  std::size_t filled = 0;
  for (const at::Tensor& range : ranges) {
    if (range.numel() == 0) {
      continue;
    }
    if (batches.empty() || filled + range.nbytes() > kPackedBytes ||
        !range.options().type_equal(batches.back().front().options())) {
      batches.emplace_back();
      filled = 0;
    }
    batches.back().push_back(flat_view(range, 0, {range.numel()}));
    filled += range.nbytes();
  }
  copies.run("the averaging of gradients between the groups of hybrid sharding",
             [&](const CallScope& scope) {
               for (const std::vector<at::Tensor>& batch : batches) {
                 average(scope, batch);
               }
             });
}

}  // namespace isograd

#pragma once

// Collectives on many tensors in one call. Shared memory reads and writes the tensors where they
// lie. For other transports they are packed into a flat buffer with a row for each rank.

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "comm/communicator.h"
#include "comm/shard_spec.h"
#include "comm/transport.h"

namespace isograd {

/// A tensor and this rank's range of it. Both are contiguous. An undefined one is read as zeros,
/// and what would be written to it is dropped. On an accelerator they may have other dtypes than
/// their batch, since packing converts them.
struct TensorShard {
  ShardSpec spec;
  at::Tensor whole;
  /// This rank's range, in any shape. It may lie in its place in `whole` for a gather.
  at::Tensor own;
};

/// What one call carries. All ranks pass the same specs.
struct ShardBatch {
  at::ScalarType dtype = at::kFloat;
  c10::Device device = c10::kCPU;
  std::vector<TensorShard> shards;
};

/// Sorts shards into batches of a size that suits a call.
class ShardBatcher {
 public:
  void add(at::ScalarType dtype, c10::Device device, TensorShard shard);
  [[nodiscard]] std::vector<ShardBatch>& all() { return all_; }

 private:
  std::vector<ShardBatch> all_;
  std::vector<std::int64_t> bytes_;
};

/// Sets `flat` to the sum of the ranks' tensors, divided by `divisor`.
void all_reduce_and_divide(const CallScope& scope, const at::Tensor& flat, double divisor);
/// Sets each `own` to its range of the sum of the ranks' `whole`, divided by `divisor`.
void reduce_scatter_coalesced(const CallScope& scope, const ShardBatch& batch, double divisor);
/// Adds the ranks' `whole` to each `own`, one after another in rank order, on any transport.
void accumulate_coalesced(const CallScope& scope, const ShardBatch& batch);
/// Fills each `whole` with the ranks' `own`. If there is a `produce`, it writes those in the order
/// of the shards, and they must lie in their places in `whole`.
void all_gather_coalesced(const CallScope& scope, const ShardBatch& batch,
                          const Producer& produce = nullptr);

class PackedBatch;

/// One of the calls above, running in the background. On a device, all ranks must start the same
/// ones. Another thread drops the tensors, so Python must not have seen them.
class CoalescedWork {
 public:
  /// `divisor` need not be known yet: a task that is already on the communicator may write it.
  static CoalescedWork all_reduce(Communicator& comm, const char* purpose, const at::Tensor& flat,
                                  std::shared_ptr<const double> divisor);
  static CoalescedWork reduce_scatter(Communicator& comm, const char* purpose, ShardBatch batch,
                                      std::shared_ptr<const double> divisor);
  static CoalescedWork all_gather(Communicator& comm, const char* purpose, ShardBatch batch);

  /// Waits until the deadline at most. Returns whether `finish` would return at once.
  [[nodiscard]] bool settle(Deadline deadline) const;
  /// Makes the result usable on the current stream. It blocks, unless the call was launched on a
  /// device. The divisor must be known by then. Call it once.
  void finish();

 private:
  CoalescedWork() = default;
  void start(Communicator& comm, const char* purpose);

  std::vector<CompletionPtr> completions_;
  /// One of these is set on a device. On the CPU the communicator's thread does everything.
  at::Tensor flat_;
  std::shared_ptr<PackedBatch> packed_batch_;
  std::shared_ptr<const double> divisor_;
  int ranks_ = 1;
};

}  // namespace isograd

#pragma once

// Collectives between whole tensors and the ranks that own their parts.

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

#include "comm/communicator.h"
#include "comm/shard_spec.h"
#include "comm/transport.h"

namespace isograd {

/// Both tensors are plain. An undefined one is read as zeros, and what would be written to it is
/// dropped.
struct TensorShard {
  ShardSpec spec;
  at::Tensor whole;
  /// This rank's range, in any shape. It may lie in its place in `whole` for a gather.
  at::Tensor own;
};

/// What one call carries. All ranks pass the same splits.
struct ShardBatch {
  at::ScalarType dtype = at::kFloat;
  c10::Device device = c10::kCPU;
  std::vector<TensorShard> shards;
};

/// Sorts portions into shipments of a size that suits a call.
class ShardBatcher {
 public:
  void add(at::ScalarType dtype, c10::Device device, TensorShard shard);
  [[nodiscard]] std::vector<ShardBatch>& all() { return all_; }

 private:
  std::vector<ShardBatch> all_;
  std::vector<std::int64_t> bytes_;
};

/// Sets each `own` to its range of the sum of the ranks' `whole`, divided by `divisor`.
void reduce_scatter_coalesced(const CallScope& scope, const ShardBatch& batch, double divisor);
/// Fills each `whole` with the ranks' `own`, which `produce` writes in the order of the portions.
void all_gather_coalesced(const CallScope& scope, const ShardBatch& batch,
                          const Producer& produce = nullptr);

class PackedBatch;

/// One of those calls, started. On a device, all ranks must start the same ones. Another thread
/// drops the shipment, so it must have no tensor that Python has seen.
class ShardWork {
 public:
  /// A task that is already on the communicator may write `divisor`.
  static ShardWork reduce_scatter(Communicator& comm, const char* purpose, ShardBatch batch,
                                  std::shared_ptr<const double> divisor);
  static ShardWork all_gather(Communicator& comm, const char* purpose, ShardBatch batch);

  /// Blocks until `finish` need not, or until the deadline, and returns whether it need not.
  [[nodiscard]] bool settle(Deadline deadline) const;
  /// Blocks until the result can be used on the current stream. Call it once.
  void finish();

 private:
  ShardWork() = default;
  void start(Communicator& comm, const char* purpose);

  std::vector<CompletionPtr> completions_;
  /// Null on the CPU, where the communicator's thread does everything.
  std::shared_ptr<PackedBatch> packed_batch_;
  std::shared_ptr<const double> divisor_;
  int ranks_ = 1;
};

}  // namespace isograd

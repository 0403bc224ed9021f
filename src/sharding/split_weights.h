#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "comm/coalesced.h"
#include "device/storage.h"

namespace isograd {

class Gatherer;

/// A parameter whose values are divided among ranks. It cannot be read while it is released.
///
/// The parameter keeps one storage, which has memory only while it is gathered, so the views that
/// autograd saved in forward have their values again in backward.
class SplitWeights {
 public:
  /// Belongs to the parameter's storage, so its values last as long as it does.
  struct Deed final : Keeper {
    std::shared_ptr<SplitWeights> weights;
    /// Null until a parallel model has the parameter.
    std::shared_ptr<Gatherer> gatherer;
    std::size_t unit = 0;
  };

  /// Null for an ordinary tensor.
  static Deed* deed_of(const at::Tensor& parameter);
  static SplitWeights* of(const at::Tensor& parameter);

  /// Local. Keeps this rank's range of `parameter`, which messages call `name`, and releases it.
  static void create(const at::Tensor& parameter, const std::string& name, const Split& split,
                     std::shared_ptr<Communicator> comm);
  SplitWeights(const at::Tensor& parameter, const Split& split, std::shared_ptr<Communicator> comm);

  /// Over the ranks of `comm`.
  [[nodiscard]] const Split& split() const { return split_; }
  [[nodiscard]] const std::shared_ptr<Communicator>& comm() const { return comm_; }
  /// This rank's range: flat, of the parameter's dtype and on its device.
  [[nodiscard]] const at::Tensor& own() const { return own_; }
  /// Local. The same, for a caller that will write to it. Throws a `UsageError` if the parameter
  /// is gathered.
  const at::Tensor& own_to_write();
  /// Runs before such a write, and may throw.
  void on_write(std::function<void()> action) { before_write_ = std::move(action); }
  /// Collective. Divides the values anew.
  void resplit(const Split& split);

  /// New memory for all values, for `add_to_batch`.
  [[nodiscard]] at::Tensor allocate_unsharded() const;
  /// Adds this rank's part in a gather. `whole` is undefined on a rank that only sends.
  void add_to_batch(ShardBatcher& batcher, const at::Tensor& whole) const;
  /// Gives the parameter the values that have been gathered.
  void install(const at::Tensor& whole);
  /// Tells the allocator of the current stream's use of them.
  void use_here() const;

  enum class Changes : std::uint8_t { IfAutogradSawAny, Expected };
  /// Keeps any changes to this rank's range, and frees the rest.
  void release(Changes changes);

 private:
  void keep_own_range(const at::Tensor& whole);

  Split split_;
  const std::shared_ptr<Communicator> comm_;
  c10::DimVector sizes_;
  c10::DimVector strides_;
  c10::VariableVersion version_;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  at::Tensor own_;
  /// Laid out like the parameter. Undefined while it is released.
  at::Tensor gathered_;
  std::uint32_t gathered_version_ = 0;
  std::function<void()> before_write_;
};

/// Throws a `UsageError` unless the weights are divided among the ranks of `comm`.
void check_same_ranks(const SplitWeights& weights, const Communicator& comm);

}  // namespace isograd

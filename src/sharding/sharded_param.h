#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "comm/coalesced.h"
#include "comm/tensor_pool.h"
#include "compat/tensor.h"
#include "device/batches.h"
#include "device/streams.h"
#include "gradients/param_layout.h"
#include "sharding/unit_source.h"
#include "sharding/unshard_request.h"
#include "sharding/weight_copies.h"

namespace isograd {

class Unsharder;

/// A parameter whose weights are divided among ranks (level 3), like FSDP's `FSDPParam`. Using the
/// parameter throws, except between `unshard` and `reshard`.
///
/// The parameter keeps one storage throughout, which has memory only while it is unsharded. So the
/// views that autograd saved in forward have their values again in backward.
///
/// While it is unsharded in another dtype than that of its shards, the parameter is *cast*: it has
/// that dtype, and a second storage. So no view ever finds elements of the wrong size.
class ShardedParam {
 public:
  /// Owned by the parameter's storage, so that the weights last as long as any tensor on it.
  struct Anchor final : ShardedStorage, UnitMember {
    [[nodiscard]] const FlatShards& shards() const override { return param->shards_; }
    [[nodiscard]] at::ScalarType dtype() const override { return param->own_.scalar_type(); }
    [[nodiscard]] const at::Tensor& own() const override { return param->own_; }
    [[nodiscard]] const at::Tensor& own_to_write() const override { return param->own_to_write(); }
    [[nodiscard]] Unit home() const override;
    [[nodiscard]] at::Tensor lend(const at::Tensor& entry) const override;

    std::shared_ptr<ShardedParam> param;
    /// Null until a wrapper has the parameter.
    std::shared_ptr<Unsharder> unsharder;
    std::size_t unit = 0;
  };

  /// Both are null for an ordinary tensor.
  static Anchor* anchor_of(const at::Tensor& parameter);
  static ShardedParam* of(const at::Tensor& parameter);

  /// Local. Keeps this rank's range of `parameter`, which messages call `name`, and frees the rest.
  static void create(const at::Tensor& parameter, const std::string& name, FlatShards shards);
  ShardedParam(const at::Tensor& parameter, std::string name, FlatShards shards);

  /// Local, while `parameter` is not unsharded. Sets the dtype of `Precision::Compute`, by default
  /// that of the shards.
  void set_compute_dtype(const at::Tensor& parameter, std::optional<at::ScalarType> dtype);
  [[nodiscard]] bool is_cast() const {
    return unsharded_.defined() && unsharded_.dtype() != own_.dtype();
  }

  /// This rank's range: flat, of the stored dtype and on the parameter's device.
  [[nodiscard]] const at::Tensor& own() const { return own_; }
  /// Local. As `own`, for a caller that will write to it. Throws a `UsageError` if the parameter
  /// is unsharded, since `reshard` could overwrite the change.
  const at::Tensor& own_to_write();
  /// Local. As `own`, with any edit that a `state_dict` still has to deliver.
  const at::Tensor& own_to_read();
  enum class Access : std::uint8_t { Read, Write };
  /// `action` runs first in those two calls, and may throw.
  void on_access(std::function<void(ShardedParam&, Access)> action) {
    before_access_ = std::move(action);
  }
  /// Throws a `UsageError` if `parameter` has become another view of its storage, so that its
  /// elements are no longer the ones that were divided.
  void check_view(const at::Tensor& parameter) const;
  [[nodiscard]] const ShardSpec& spec() const { return shards_.spec; }
  /// Collective. Divides the weights in another way among the same ranks.
  void repartition(const ShardSpec& spec);

  /// New memory for all of the weights. `pool` may be null.
  [[nodiscard]] at::Tensor allocate_unsharded(Precision precision, const TensorPool* pool) const;
  /// Adds this parameter to an all-gather into `output`, which is undefined if this rank only
  /// sends.
  void add_to_batch(ShardBatcher& batcher, const at::Tensor& output, Precision precision) const;
  /// Local. Gives the parameter the `output` of that all-gather.
  void unshard(const at::Tensor& output);
  /// Tells the allocator that the current stream uses the unsharded weights.
  void record_stream() const { isograd::record_stream(unsharded_); }

  /// Has the parameter's strides. Undefined unless the parameter is unsharded.
  [[nodiscard]] const at::Tensor& unsharded() const { return unsharded_; }
  [[nodiscard]] WeightCopies& copies() { return copies_; }
  /// Local. Takes the values of `whole`, whether or not the parameter is unsharded.
  void assign(const at::Tensor& whole);

  using Changes = WeightChanges;
  /// Local. Has the batches copy the changes to this rank's range, and frees the unsharded weights.
  /// If the parameter is cast, the elements that have not changed keep all their bits.
  void reshard(Changes changes, CopyBatch& copies, EditBatch& edits);

 private:
  [[nodiscard]] at::ScalarType dtype_of(Precision precision) const {
    return precision == Precision::Compute ? compute_dtype_ : own_.scalar_type();
  }
  [[nodiscard]] at::Tensor own_range_of(const at::Tensor& whole) const;
  void keep_own_range(const at::Tensor& whole);

  WeakStorage& storage_of(at::ScalarType dtype) {
    return dtype == own_.scalar_type() ? storage_ : cast_storage_;
  }
  /// Makes a new one if no tensor has kept the last.
  c10::Storage sealed_storage_of(at::ScalarType dtype);
  /// Gives the parameter `dtype` and its storage, unless the user has given it other memory.
  void convert_parameter(at::ScalarType dtype);

  std::string name_;
  FlatShards shards_;
  c10::DimVector sizes_;
  c10::DimVector strides_;
  VersionCounter version_;
  at::ScalarType compute_dtype_;
  /// These are weak because the parameter owns this object, through its storage and the anchor.
  WeakTensor parameter_;
  WeakStorage storage_;
  WeakStorage cast_storage_;
  std::weak_ptr<Anchor> anchor_;
  at::Tensor own_;
  at::Tensor unsharded_;
  std::uint32_t version_at_unshard_ = 0;
  WeightCopies copies_;
  std::function<void(ShardedParam&, Access)> before_access_;
};

/// This rank's range of the weights if `ParamLayout::weights` is set, and otherwise `parameter`.
at::Tensor local_weights(const at::Tensor& parameter);
/// As `local_weights`, with the check of `ShardedParam::own_to_write`.
at::Tensor local_weights_to_write(const at::Tensor& parameter);

/// Throws a `UsageError` unless `weights` are divided among the ranks of `comm`.
void check_same_ranks(const FlatShards& weights, const Communicator& comm);

}  // namespace isograd

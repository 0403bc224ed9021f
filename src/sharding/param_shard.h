#pragma once

#include <ATen/core/Tensor.h>

#include "device/batches.h"
#include "gradients/param_layout.h"
#include "sharding/optimizer.h"

namespace isograd {

/// This rank's range of one parameter of a sharded optimizer, as the local optimizer sees it. A
/// parameter of 16 bits is updated in a copy of 32 bits, its master weights.
class ParamShard {
 public:
  /// The parameter's values, for one update.
  struct Weights {
    /// Contiguous, so a copy if the parameter has other strides. Undefined at level 3.
    at::Tensor whole;
    /// This rank's range of them.
    at::Tensor own;
  };

  ParamShard(at::Tensor parameter, FlatShards shards);

  [[nodiscard]] const at::Tensor& parameter() const { return parameter_; }
  [[nodiscard]] const FlatShards& shards() const { return shards_; }
  /// The local optimizer's parameter: the range itself or its master weights. Undefined on a rank
  /// that owns nothing, and before the first `refresh`.
  [[nodiscard]] const at::Tensor& slice() const { return slice_; }
  [[nodiscard]] bool has_master() const { return master_.defined(); }

  /// Brings the slice up to date with the parameter, which the user may have loaded, edited or
  /// converted. Collective if the weights are sharded, and in another way than the state. Master
  /// weights are up to date only after `edits`.
  Weights refresh(EditBatch& edits);
  /// Local. Lets the other ranks copy this rank's range of whole weights from where it lies. That
  /// is slow to set up, so it waits until the range has had one address in two updates in a row.
  void share(const Weights& weights);
  /// Local. Copies the updated slice to `weights`, unless the update was in place.
  void write_back(const Weights& weights, CopyBatch& copies);
  /// Local. A slice from before the weights were sharded would keep all of them alive.
  void follow_sharded_weights();

  /// Adds the master weights to `state`, if they hold more than the parameter does.
  void save_master(Fields& state) const;
  /// Removes the master weights from `state`, and returns them if this shard has a use for them.
  at::Tensor extract_master(Fields& state);
  /// Takes what `extract_master` returned.
  void load_master(const at::Tensor& master);

 private:
  void make_master(const at::Tensor& own);
  void point_slice_at(const at::Tensor& values);

  at::Tensor parameter_;
  FlatShards shards_;
  c10::DimVector sizes_;
  at::Tensor slice_;
  at::Tensor master_;
  /// Before an update the master weights are only the parameter's values, or older than those.
  bool master_is_updated_ = false;
  const void* last_address_ = nullptr;
  const void* shared_address_ = nullptr;
};

}  // namespace isograd

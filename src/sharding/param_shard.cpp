#include "sharding/param_shard.h"

#include <limits>

#include "comm/tensor_pool.h"
#include "device/tensors.h"
#include "gradients/sharded_gradient.h"
#include "sharding/fields.h"
#include "sharding/sharded_param.h"

namespace isograd {

ParamShard::ParamShard(at::Tensor parameter, FlatShards shards)
    : parameter_(std::move(parameter)),
      shards_(std::move(shards)),
      sizes_(own_sizes(parameter_.sizes(), shards_.spec, shards_.comm->info().rank)) {}

void ParamShard::point_slice_at(const at::Tensor& values) {
  if (!slice_.defined()) {
    slice_ = values.variable_data();
    slice_.set_requires_grad(values.is_floating_point() || values.is_complex());
  } else if (slice_.const_data_ptr() != values.const_data_ptr() ||
             slice_.dtype() != values.dtype() || slice_.sizes() != values.sizes()) {
    slice_.set_data(values);
  }
}

void ParamShard::make_master(const at::Tensor& own) {
  if (const at::ScalarType dtype = widened(own.scalar_type());
      dtype != own.scalar_type() && !has_master()) {
    master_ = contiguous_as(own, dtype);
    point_slice_at(master_);
  }
}

ParamShard::Weights ParamShard::refresh(EditBatch& edits) {
  Weights weights;
  // The parameter may have been given another shape for the same elements.
  sizes_ = own_sizes(parameter_.sizes(), shards_.spec, shards_.comm->info().rank);
  if (ShardedParam* sharded = ShardedParam::of(parameter_)) {
    if (sharded->spec() != shards_.spec) {
      sharded->repartition(shards_.spec);
    }
    weights.own = flat_view(local_weights_to_write(parameter_), 0, sizes_);
  } else {
    weights.whole = contiguous(parameter_);
  }
  if (!shards_.spec.is_owner(shards_.comm->info().rank)) {
    return weights;
  }
  if (weights.whole.defined()) {
    weights.own = flat_view(weights.whole, shards_.own().begin, sizes_);
  }
  const at::Tensor& own = weights.own;
  if (has_master() && widened(own.scalar_type()) != own.scalar_type()) {
    // Where the weights are no longer the rounded master, something has loaded or edited them.
    master_ = flat_view(contiguous(master_.to(own.device())), 0, sizes_);
    edits.add(master_, own);
  } else {
    master_.reset();
  }
  if (parameter_.requires_grad() || parameter_.grad().defined()) {
    make_master(own);
  }
  point_slice_at(has_master() ? master_ : own);
  return weights;
}

void ParamShard::share(const Weights& weights) {
  if (!weights.own.defined() || !weights.whole.is_same(parameter_) || !weights.own.is_cpu()) {
    return;
  }
  const void* address = weights.own.const_data_ptr();
  if (std::exchange(last_address_, address) == address &&
      std::exchange(shared_address_, address) != address) {
    share_in_place(*shards_.comm, weights.own);
  }
}

void ParamShard::write_back(const Weights& weights, CopyBatch& copies) {
  master_is_updated_ = true;
  // An optimizer may also have given its parameter other memory.
  if (slice_.defined() && slice_.const_data_ptr() != weights.own.const_data_ptr()) {
    copies.add(weights.own, slice_);
    master_ = has_master() ? alias_of(slice_) : at::Tensor();
  }
}

void ParamShard::follow_sharded_weights() {
  const ShardedParam* sharded = ShardedParam::of(parameter_);
  if (sharded != nullptr && sharded->spec() == shards_.spec && slice_.defined() && !has_master() &&
      !slice_.is_alias_of(sharded->own())) {
    slice_.set_data(flat_view(sharded->own(), 0, sizes_));
  }
}

void ParamShard::save_master(Fields& state) const {
  if (has_master() && master_is_updated_) {
    state[kMasterWeights] = master_;
  }
}

at::Tensor ParamShard::extract_master(Fields& state) {
  if (!state.empty()) {
    make_master(slice_);
  }
  const auto saved = state.extract(kMasterWeights);
  return saved && has_master() ? buffer_of(saved.mapped(), kMasterWeights, master_) : at::Tensor();
}

void ParamShard::load_master(const at::Tensor& master) {
  master_is_updated_ = master.defined();
  if (master.defined()) {
    master_.copy_(master);
  } else if (has_master()) {
    // Equal to no weight, so that the next `refresh` starts from the weights.
    master_.fill_(std::numeric_limits<float>::quiet_NaN());
  }
}

}  // namespace isograd

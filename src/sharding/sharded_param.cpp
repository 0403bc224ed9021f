#include "sharding/sharded_param.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/strides.h>
#include <isograd/error.h>

#include "base/text.h"
#include "device/tensors.h"

namespace isograd {
namespace {

c10::DimVector dense_strides(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense()
             ? c10::DimVector(tensor.strides())
             : c10::DimVector(at::infer_dense_strides(tensor.sizes(), tensor.strides()));
}

}  // namespace

ShardedParam::Anchor* ShardedParam::anchor_of(const at::Tensor& parameter) {
  return dynamic_cast<Anchor*>(storage_owner(parameter));
}

ShardedParam* ShardedParam::of(const at::Tensor& parameter) {
  const Anchor* anchor = anchor_of(parameter);
  return anchor != nullptr ? anchor->param.get() : nullptr;
}

void ShardedParam::create(const at::Tensor& parameter, const std::string& name, FlatShards shards) {
  if (is_lazy(parameter.device())) {
    throw UsageError(text("The parameter ", name, " is on a lazy device, and cannot be sharded."));
  }
  const auto anchor = std::make_shared<Anchor>();
  anchor->param = std::make_shared<ShardedParam>(parameter, std::move(shards));
  ShardedParam& param = *anchor->param;
  const c10::Storage storage = sealed_storage(
      parameter.nbytes(), parameter.device(), anchor,
      text(
          "The parameter ", name,
          " is sharded, and has been released. It can be used while its listed module is called, "
          "or under `gathered`. Another listed module cannot take it over, but can copy its values "
          "there."));
  param.storage_ = WeakStorage(storage);
  parameter.set_data(strided_tensor_on(storage, parameter.options(), param.sizes_, param.strides_));
}

ShardedParam::ShardedParam(const at::Tensor& parameter, FlatShards shards)
    : shards_(std::move(shards)),
      sizes_(parameter.sizes()),
      strides_(dense_strides(parameter)),
      version_(version_counter_of(parameter)) {
  keep_own_range(parameter);
}

void ShardedParam::keep_own_range(const at::Tensor& whole) {
  const c10::InferenceMode ordinary(false);
  const auto [begin, size] = shards_.own();
  if (!own_.defined() || own_.numel() != size) {
    own_ = alias_of(at::empty({size}, at::device(whole.device()).dtype(whole.dtype())));
  }
  copy_values(own_, flat_view(contiguous(whole), begin, {size}));
}

const at::Tensor& ShardedParam::own_to_write() {
  if (before_access_) {
    before_access_(*this, Access::Write);
  }
  return own_;
}

const at::Tensor& ShardedParam::own_to_read() {
  if (before_access_) {
    before_access_(*this, Access::Read);
  }
  return own_;
}

void ShardedParam::check_view(const at::Tensor& parameter) const {
  const bool same_order =
      (parameter.sizes().equals(sizes_) && parameter.strides().equals(strides_)) ||
      (parameter.is_contiguous() && c10::contiguous_strides(sizes_) == strides_);
  if (!same_order || parameter.numel() != shards_.spec.count || parameter.dtype() != own_.dtype()) {
    throw UsageError(text("A sharded parameter of ", at::IntArrayRef(sizes_),
                          " has been replaced by a view of itself, of ", parameter.sizes(),
                          ". Assign a clone of the view instead, under `gathered`."));
  }
}

void ShardedParam::repartition(const ShardSpec& spec) {
  own_to_write();
  const at::Tensor whole = allocate_unsharded();
  ShardBatcher batcher;
  add_to_batch(batcher, whole);
  shards_.comm->run("the division of a parameter", [&](const CallScope& scope) {
    all_gather_coalesced(scope, batcher.all().front());
  });
  shards_.spec = spec;
  keep_own_range(whole);
}

at::Tensor ShardedParam::allocate_unsharded() const {
  const c10::InferenceMode ordinary(false);
  return at::empty(sizes_, own_.options());
}

void ShardedParam::add_to_batch(ShardBatcher& batcher, const at::Tensor& output) const {
  batcher.add(own_.scalar_type(), own_.device(), {shards_.spec, output, own_});
}

void ShardedParam::unshard(const at::Tensor& output) {
  unsharded_ = output;
  if (!output.strides().equals(strides_)) {
    const c10::InferenceMode ordinary(false);
    unsharded_ = at::empty_strided(sizes_, strides_, output.options());
    copy_values(unsharded_, output);
  }
  version_at_unshard_ = version_.current_version();
  if (const c10::Storage storage = storage_.lock()) {
    unseal(storage, unsharded_.storage());
  }
}

void ShardedParam::assign(const at::Tensor& whole) {
  keep_own_range(whole);
  if (unsharded_.defined()) {
    copy_values(unsharded_, whole);
  }
}

void ShardedParam::reshard(Changes changes) {
  if (changes == Changes::Keep || (changes == Changes::KeepIfAutogradSawAny &&
                                   version_at_unshard_ != version_.current_version())) {
    record_stream();
    keep_own_range(unsharded_);
  }
  if (const c10::Storage storage = storage_.lock()) {
    seal(storage);
  }
  unsharded_.reset();
}

at::Tensor local_weights(const at::Tensor& parameter) {
  ShardedParam* sharded = ShardedParam::of(parameter);
  if (sharded == nullptr) {
    return parameter;
  }
  sharded->check_view(parameter);
  return sharded->own_to_read();
}

at::Tensor local_weights_to_write(const at::Tensor& parameter) {
  if (ShardedParam* sharded = ShardedParam::of(parameter)) {
    sharded->own_to_write();
  }
  return local_weights(parameter);
}

void check_same_ranks(const FlatShards& weights, const Communicator& comm) {
  if (weights.comm->info().members != comm.info().members) {
    throw UsageError(text("A parameter is sharded over ", rank_list(weights.comm->info().members),
                          ", but the optimizer over ", rank_list(comm.info().members),
                          ". Use one group for both."));
  }
}

}  // namespace isograd

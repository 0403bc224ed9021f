#include "sharding/sharded_param.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/strides.h>
#include <isograd/error.h>

#include <cstring>

#include "base/text.h"
#include "compat/leaf_dtype.h"
#include "device/tensors.h"
#include "sharding/unsharder.h"

namespace isograd {
namespace {

c10::DimVector dense_strides(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense()
             ? c10::DimVector(tensor.strides())
             : c10::DimVector(at::infer_dense_strides(tensor.sizes(), tensor.strides()));
}

}  // namespace

UnitMember::Unit ShardedParam::Anchor::home() const {
  return {unsharder, unit};
}

at::Tensor ShardedParam::Anchor::lend(const at::Tensor& entry) const {
  const at::Tensor& whole = param->unsharded();
  const bool is_whole = whole.defined() && entry.sizes() == whole.sizes() &&
                        entry.strides() == whole.strides() && entry.dtype() == whole.dtype() &&
                        entry.numel() > 0;
  return is_whole ? unsharder->lend(*param) : entry.clone();
}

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
  anchor->param = std::make_shared<ShardedParam>(parameter, name, std::move(shards));
  ShardedParam& param = *anchor->param;
  param.anchor_ = anchor;
  parameter.set_data(strided_tensor_on(param.sealed_storage_of(parameter.scalar_type()),
                                       parameter.options(), param.sizes_, param.strides_));
}

ShardedParam::ShardedParam(const at::Tensor& parameter, std::string name, FlatShards shards)
    : name_(std::move(name)),
      shards_(std::move(shards)),
      sizes_(parameter.sizes()),
      strides_(dense_strides(parameter)),
      version_(version_counter_of(parameter)),
      compute_dtype_(parameter.scalar_type()) {
  keep_own_range(parameter);
}

void ShardedParam::set_compute_dtype(const at::Tensor& parameter,
                                     std::optional<at::ScalarType> dtype) {
  compute_dtype_ = dtype.value_or(own_.scalar_type());
  // An earlier wrapper may have cast it to another dtype.
  cast_storage_ = WeakStorage();
  update_gradient_dtype(parameter);
  parameter_ = WeakTensor(compute_dtype_ != own_.scalar_type() ? parameter : at::Tensor());
}

c10::Storage ShardedParam::sealed_storage_of(at::ScalarType dtype) {
  c10::Storage storage = storage_of(dtype).lock();
  if (!storage) {
    storage = sealed_storage(
        shards_.spec.count * c10::elementSize(dtype), own_.device(), anchor_.lock(),
        text("The parameter ", name_,
             " is sharded, and has been released. It can be used while its listed module is "
             "called, or under `gathered`. Another listed module cannot take it over, but can copy "
             "its values there."));
    storage_of(dtype) = WeakStorage(storage);
  }
  return storage;
}

void ShardedParam::convert_parameter(at::ScalarType dtype) {
  if (const at::Tensor parameter = parameter_.lock(); of(parameter) == this) {
    set_storage_and_dtype(parameter, sealed_storage_of(dtype), dtype);
    // The accumulator follows only the unsharded parameter, which is the one that gets gradients.
    if (unsharded_.defined()) {
      update_gradient_dtype(parameter);
    }
  }
}

at::Tensor ShardedParam::own_range_of(const at::Tensor& whole) const {
  const auto [begin, size] = shards_.own();
  return flat_view(contiguous(whole), begin, {size});
}

void ShardedParam::keep_own_range(const at::Tensor& whole) {
  const c10::InferenceMode ordinary(false);
  const std::int64_t size = shards_.own().size;
  if (!own_.defined() || own_.numel() != size) {
    own_ = alias_of(at::empty({size}, at::device(whole.device()).dtype(whole.dtype())));
  }
  copy_values(own_, own_range_of(whole));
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
  if (!same_order || parameter.numel() != shards_.spec.count ||
      parameter.dtype() != (is_cast() ? unsharded_ : own_).dtype()) {
    throw UsageError(text("A sharded parameter of ", at::IntArrayRef(sizes_),
                          " has been replaced by a view of itself, of ", parameter.sizes(),
                          ". Assign a clone of the view instead, under `gathered`."));
  }
}

void ShardedParam::repartition(const ShardSpec& spec) {
  own_to_write();
  const at::Tensor whole = allocate_unsharded(Precision::Stored, nullptr);
  ShardBatcher batcher;
  add_to_batch(batcher, whole, Precision::Stored);
  shards_.comm->run("the division of a parameter", [&](const CallScope& scope) {
    all_gather_coalesced(scope, batcher.all().front());
  });
  shards_.spec = spec;
  keep_own_range(whole);
}

at::Tensor ShardedParam::allocate_unsharded(Precision precision, const TensorPool* pool) const {
  const c10::InferenceMode ordinary(false);
  const at::TensorOptions options = own_.options().dtype(dtype_of(precision));
  return pool != nullptr ? pool->empty(sizes_, options) : at::empty(sizes_, options);
}

void ShardedParam::add_to_batch(ShardBatcher& batcher, const at::Tensor& output,
                                Precision precision) const {
  const at::ScalarType dtype = dtype_of(precision);
  at::Tensor sent = own_;
  if (dtype != own_.scalar_type() && !has_streams(own_.device())) {
    // Cast straight into the output, which takes neither more memory nor another copy.
    sent = output.defined() ? own_range_of(output)
                            : at::empty(own_.sizes(), own_.options().dtype(dtype));
    copy_values(sent, own_);
  }
  batcher.add(dtype, own_.device(), {shards_.spec, output, std::move(sent)});
}

void ShardedParam::unshard(const at::Tensor& output) {
  unsharded_ = output;
  if (!output.strides().equals(strides_)) {
    const c10::InferenceMode ordinary(false);
    unsharded_ = at::empty_strided(sizes_, strides_, output.options());
    copy_values(unsharded_, output);
  }
  version_at_unshard_ = version_.current_version();
  convert_parameter(output.scalar_type());
  if (const c10::Storage storage = storage_of(output.scalar_type()).lock()) {
    unseal(storage, unsharded_.storage());
  }
}

void ShardedParam::assign(const at::Tensor& whole) {
  keep_own_range(whole);
  if (unsharded_.defined()) {
    copy_values(unsharded_, whole);
  }
}

void ShardedParam::reshard(Changes changes, CopyBatch& copies, EditBatch& edits) {
  if (changes == Changes::Keep || (changes == Changes::KeepIfAutogradSawAny &&
                                   version_at_unshard_ != version_.current_version())) {
    record_stream();
    const c10::InferenceMode ordinary(false);
    const at::Tensor now = own_range_of(unsharded_);
    if (is_cast()) {
      edits.add(own_, now);
    } else if (now.numel() > 0 &&
               (!now.is_cpu() ||
                std::memcmp(now.const_data_ptr(), own_.const_data_ptr(), now.nbytes()) != 0)) {
      copies.add(own_, now);
    }
  }
  if (const c10::Storage storage = storage_of(unsharded_.scalar_type()).lock()) {
    seal(storage);
  }
  unsharded_.reset();
  convert_parameter(own_.scalar_type());
}

at::Tensor local_weights(const at::Tensor& parameter) {
  ShardedParam* sharded = ShardedParam::of(parameter);
  if (sharded == nullptr) {
    const auto* storage = dynamic_cast<const ShardedStorage*>(storage_owner(parameter));
    return storage != nullptr ? storage->own() : parameter;
  }
  sharded->check_view(parameter);
  return sharded->own_to_read();
}

at::Tensor local_weights_to_write(const at::Tensor& parameter) {
  if (const auto* storage = dynamic_cast<const ShardedStorage*>(storage_owner(parameter))) {
    static_cast<void>(storage->own_to_write());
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

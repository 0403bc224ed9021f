#include "sharding/sharded_param.h"

#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/InferenceMode.h>
#include <isograd/error.h>

#include "base/text.h"
#include "device/streams.h"

namespace isograd {
namespace {

c10::DimVector dense_strides(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense()
             ? c10::DimVector(tensor.strides())
             : c10::DimVector(at::infer_dense_strides(tensor.sizes(), tensor.strides()));
}

}  // namespace

ShardedParam::Deed* ShardedParam::deed_of(const at::Tensor& parameter) {
  return dynamic_cast<Deed*>(storage_owner(parameter));
}

ShardedParam* ShardedParam::of(const at::Tensor& parameter) {
  const Deed* deed = deed_of(parameter);
  return deed != nullptr ? deed->weights.get() : nullptr;
}

void ShardedParam::create(const at::Tensor& parameter, const std::string& name,
                          const ShardSpec& spec, std::shared_ptr<Communicator> comm) {
  const auto deed = std::make_shared<Deed>();
  deed->weights = std::make_shared<ShardedParam>(parameter, spec, std::move(comm));
  ShardedParam& weights = *deed->weights;
  const c10::Storage storage = sealed_storage(
      parameter.nbytes(), parameter.device(), deed,
      text("The parameter ", name,
           " is sharded, and has been released. It can be used while its listed module is called, "
           "or under `gathered`."));
  weights.storage_ = storage.getWeakStorageImpl();
  auto released = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(storage), c10::DispatchKeySet(parameter.options().computeDispatchKey()),
      parameter.dtype());
  released.unsafeGetTensorImpl()->set_sizes_and_strides(weights.sizes_, weights.strides_);
  parameter.set_data(released);
}

ShardedParam::ShardedParam(const at::Tensor& parameter, const ShardSpec& spec,
                           std::shared_ptr<Communicator> comm)
    : spec_(spec),
      comm_(std::move(comm)),
      sizes_(parameter.sizes()),
      strides_(dense_strides(parameter)),
      version_(parameter.unsafeGetTensorImpl()->version_counter()),
      storage_(c10::intrusive_ptr<c10::StorageImpl>()) {
  keep_own_range(parameter);
}

void ShardedParam::keep_own_range(const at::Tensor& whole) {
  const c10::InferenceMode ordinary(false);
  const auto [begin, size] = spec_.range(comm_->info().rank);
  if (!own_.defined() || own_.numel() != size) {
    own_ = alias_of(at::empty({size}, at::device(whole.device()).dtype(whole.dtype())));
  }
  copy_values(own_, flat_view(contiguous(whole), begin, {size}));
}

const at::Tensor& ShardedParam::own_to_write() {
  if (before_write_) {
    before_write_();
  }
  return own_;
}

void ShardedParam::repartition(const ShardSpec& spec) {
  own_to_write();
  const at::Tensor whole = allocate_unsharded();
  ShardBatcher batcher;
  add_to_batch(batcher, whole);
  comm_->run("the division of a parameter",
             [&](const CallScope& scope) { all_gather_coalesced(scope, batcher.all().front()); });
  spec_ = spec;
  keep_own_range(whole);
}

at::Tensor ShardedParam::allocate_unsharded() const {
  const c10::InferenceMode ordinary(false);
  return at::empty(sizes_, own_.options());
}

void ShardedParam::add_to_batch(ShardBatcher& batcher, const at::Tensor& whole) const {
  batcher.add(own_.scalar_type(), own_.device(), {spec_, whole, own_});
}

void ShardedParam::install(const at::Tensor& whole) {
  gathered_ = whole;
  if (!whole.strides().equals(strides_)) {
    const c10::InferenceMode ordinary(false);
    gathered_ = at::empty_strided(sizes_, strides_, whole.options());
    copy_values(gathered_, whole);
  }
  gathered_version_ = version_.current_version();
  if (const c10::Storage storage{storage_.lock()}) {
    unseal(storage, gathered_.storage());
  }
}

void ShardedParam::record_stream() const {
  isograd::record_stream(gathered_);
}

void ShardedParam::release(Changes changes) {
  if (changes == Changes::Expected || gathered_version_ != version_.current_version()) {
    record_stream();
    keep_own_range(gathered_);
  }
  if (const c10::Storage storage{storage_.lock()}) {
    seal(storage);
  }
  gathered_.reset();
}

void check_same_ranks(const ShardedParam& weights, const Communicator& comm) {
  if (weights.comm()->info().members != comm.info().members) {
    throw UsageError(text("A parameter is sharded over ", rank_list(weights.comm()->info().members),
                          ", but the optimizer over ", rank_list(comm.info().members),
                          ". Use one group for both."));
  }
}

}  // namespace isograd

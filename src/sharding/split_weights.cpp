#include "sharding/split_weights.h"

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

SplitWeights::Deed* SplitWeights::deed_of(const at::Tensor& parameter) {
  return dynamic_cast<Deed*>(keeper_of(parameter));
}

SplitWeights* SplitWeights::of(const at::Tensor& parameter) {
  const Deed* deed = deed_of(parameter);
  return deed != nullptr ? deed->weights.get() : nullptr;
}

void SplitWeights::create(const at::Tensor& parameter, const std::string& name, const Split& split,
                          std::shared_ptr<Communicator> comm) {
  const auto deed = std::make_shared<Deed>();
  deed->weights = std::make_shared<SplitWeights>(parameter, split, std::move(comm));
  SplitWeights& weights = *deed->weights;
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

SplitWeights::SplitWeights(const at::Tensor& parameter, const Split& split,
                           std::shared_ptr<Communicator> comm)
    : split_(split),
      comm_(std::move(comm)),
      sizes_(parameter.sizes()),
      strides_(dense_strides(parameter)),
      version_(parameter.unsafeGetTensorImpl()->version_counter()),
      storage_(c10::intrusive_ptr<c10::StorageImpl>()) {
  keep_own_range(parameter);
}

void SplitWeights::keep_own_range(const at::Tensor& whole) {
  const c10::InferenceMode ordinary(false);
  const auto [begin, size] = split_.range(comm_->info().rank);
  if (!own_.defined() || own_.numel() != size) {
    own_ = alias_of(at::empty({size}, at::device(whole.device()).dtype(whole.dtype())));
  }
  copy_values(own_, window(plain(whole), begin, {size}));
}

const at::Tensor& SplitWeights::own_to_write() {
  if (before_write_) {
    before_write_();
  }
  return own_;
}

void SplitWeights::resplit(const Split& split) {
  own_to_write();
  const at::Tensor whole = allocate_unsharded();
  ShardBatcher batcher;
  add_to_batch(batcher, whole);
  comm_->run("the division of a parameter",
             [&](const CallScope& scope) { all_gather_coalesced(scope, batcher.all().front()); });
  split_ = split;
  keep_own_range(whole);
}

at::Tensor SplitWeights::allocate_unsharded() const {
  const c10::InferenceMode ordinary(false);
  return at::empty(sizes_, own_.options());
}

void SplitWeights::add_to_batch(ShardBatcher& batcher, const at::Tensor& whole) const {
  batcher.add(own_.scalar_type(), own_.device(), {split_, whole, own_});
}

void SplitWeights::install(const at::Tensor& whole) {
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

void SplitWeights::use_here() const {
  isograd::use_here(gathered_);
}

void SplitWeights::release(Changes changes) {
  if (changes == Changes::Expected || gathered_version_ != version_.current_version()) {
    use_here();
    keep_own_range(gathered_);
  }
  if (const c10::Storage storage{storage_.lock()}) {
    seal(storage);
  }
  gathered_.reset();
}

void check_same_ranks(const SplitWeights& weights, const Communicator& comm) {
  if (weights.comm()->info().members != comm.info().members) {
    throw UsageError(text("A parameter is sharded over ", rank_list(weights.comm()->info().members),
                          ", but the optimizer over ", rank_list(comm.info().members),
                          ". Use one group for both."));
  }
}

}  // namespace isograd

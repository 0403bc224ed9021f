#include "gradients/sharded_gradient.h"

#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <ATen/ops/_to_copy.h>
#include <ATen/ops/empty.h>
#include <isograd/error.h>

#include "compat/placeholder.h"
#include "device/huge_pages.h"
#include "device/streams.h"
#include "device/tensors.h"
#include "gradients/gradient_accessor.h"

namespace isograd {
namespace {

constexpr const char* kRefusal =
    "This gradient is sharded: no rank holds all of it, so it can be cleared but not read or "
    "changed. Use isograd's clip_grad_norm to clip or measure gradients.";

// The slices of tensor parallelism come to these kernels too, and have no `ShardedGradient`.
at::Tensor& zero(at::Tensor& placeholder) {
  ShardedGradient* gradient = ShardedGradient::of(placeholder);
  if (gradient == nullptr) {
    const auto plain = without_placeholder_kernels();
    return placeholder.zero_();
  }
  TORCH_CHECK(gradient->spec().count == placeholder.numel(), kRefusal);
  gradient->clear();
  return placeholder;
}

void zero_each(at::TensorList tensors) {
  for (const at::Tensor& tensor : tensors) {
    tensor.zero_();
  }
}

/// `Module.to` converts each gradient with its parameter.
at::Tensor to_copy(const at::Tensor& placeholder, std::optional<at::ScalarType> dtype,
                   std::optional<at::Layout> layout, std::optional<at::Device> device,
                   std::optional<bool> pin_memory, bool non_blocking,
                   std::optional<at::MemoryFormat> memory_format) {
  const ShardedGradient* gradient = ShardedGradient::of(placeholder);
  if (gradient == nullptr) {
    const auto plain = without_placeholder_kernels();
    return at::_to_copy(placeholder, dtype, layout, device, pin_memory, non_blocking,
                        memory_format);
  }
  const at::ScalarType type = dtype.value_or(placeholder.scalar_type());
  TORCH_CHECK(gradient->spec().count == placeholder.numel() &&
                  layout.value_or(at::kStrided) == at::kStrided &&
                  (c10::isFloatingType(type) || c10::isComplexType(type)),
              kRefusal);
  return gradient->convert(placeholder.sizes(),
                           at::dtype(type).device(device.value_or(placeholder.device())));
}

const torch::Library kPlaceholderKernels = [] {
  torch::Library kernels = placeholder_kernels();
  kernels.impl("zero_", zero);
  kernels.impl("_to_copy", to_copy);
  kernels.impl("_foreach_zero_", zero_each);
  kernels.impl("_amp_foreach_non_finite_check_and_unscale_", ShardedGradient::unscale);
  return kernels;
}();

}  // namespace

c10::DimVector own_sizes(at::IntArrayRef sizes, const ShardSpec& spec, int rank) {
  return spec.owners() == 1 && spec.is_owner(rank) ? c10::DimVector(sizes)
                                                   : c10::DimVector{spec.range(rank).size};
}

ShardedGradient* ShardedGradient::of(const at::Tensor& gradient) {
  StorageOwner* owner = is_placeholder(gradient) ? storage_owner(gradient) : nullptr;
  // A step asks several times for each parameter, and dynamic_cast is slow.
  return owner != nullptr && typeid(*owner) == typeid(ShardedGradient)
             ? static_cast<ShardedGradient*>(owner)
             : nullptr;
}

c10::Storage ShardedGradient::create(const at::Tensor& parameter, const ShardSpec& spec,
                                     const std::shared_ptr<Communicator>& comm) {
  return sealed_storage(parameter.numel() * c10::elementSize(widened(stored_dtype(parameter))),
                        parameter.device(),
                        std::make_shared<ShardedGradient>(parameter, spec, comm), kRefusal);
}

at::Tensor ShardedGradient::placeholder(const c10::Storage& storage, const at::Tensor& parameter) {
  return make_placeholder(storage, parameter.options().dtype(widened(stored_dtype(parameter))),
                          parameter.sizes());
}

ShardedGradient::ShardedGradient(const at::Tensor& parameter, const ShardSpec& spec,
                                 const std::shared_ptr<Communicator>& comm)
    : spec_(spec),
      comm_(comm),
      rank_(comm->info().rank),
      sizes_(own_sizes(parameter.sizes(), spec, rank_)),
      options_(at::device(parameter.device()).dtype(widened(stored_dtype(parameter)))) {}

FlatShards ShardedGradient::shards() const {
  FlatShards shards{comm_.lock(), spec_};
  if (!shards.comm) {
    throw UsageError("These sharded gradients have outlived their parallel model.");
  }
  return shards;
}

bool ShardedGradient::suits(const at::Tensor& parameter) const {
  return options_.dtype() == widened(stored_dtype(parameter)) &&
         options_.device() == parameter.device() &&
         (sizes_.size() == 1 || parameter.sizes().equals(sizes_));
}

at::Tensor ShardedGradient::convert(at::IntArrayRef sizes, const at::TensorOptions& options) const {
  const auto copy = std::make_shared<ShardedGradient>(*this);
  // An empty tensor resolves a device that was given without an index.
  copy->options_ = at::empty({0}, options.dtype(widened(options.dtype().toScalarType()))).options();
  copy->own_ =
      has_values_ ? own_.to(copy->options_, /*non_blocking=*/false, /*copy=*/true) : at::Tensor();
  copy->local = local.defined() ? local.to(options, /*non_blocking=*/false, /*copy=*/true) : local;
  return make_placeholder(sealed_storage(spec_.count * copy->options_.dtype().itemsize(),
                                         copy->options_.device(), copy, kRefusal),
                          copy->options_, sizes);
}

const at::Tensor& ShardedGradient::memory() {
  if (!own_.defined()) {
    own_ = alias_of(empty_huge_pages(sizes_, options_));
  }
  if (has_streams(options_.device())) {
    record_stream(own_);
  }
  return own_;
}

const at::Tensor& ShardedGradient::own() {
  if (local.defined()) {
    throw UsageError(
        "The gradients have not been sent to their owners, because the last backward pass ran "
        "under no_sync. Run the last pass of each step outside it.");
  }
  if (!std::exchange(has_values_, true)) {
    memory().zero_();
  }
  return memory();
}

at::Tensor ShardedGradient::direct_output(at::ScalarType dtype) {
  return has_values_ || options_.dtype() != dtype ? at::Tensor() : memory();
}

void ShardedGradient::add(const at::Tensor& range, PairLists& additions) {
  const bool had_values = std::exchange(has_values_, true);
  if (!range.defined() || range.numel() == 0) {
    return;
  }
  record_stream(range);
  if (const at::Tensor shaped = flat_view(range, 0, sizes_); had_values) {
    additions.add(memory(), shaped);
  } else {
    memory().copy_(shaped);
  }
}

void ShardedGradient::reweigh(double samples) {
  if (const auto carried = static_cast<double>(std::exchange(carried_samples_, 0));
      carried > 0 && has_values_) {
    memory().mul_(carried / samples);
  }
}

void ShardedGradient::clear() {
  local.reset();
  has_values_ = false;
  carried_samples_ = 0;
  ++times_cleared_;
}

void ShardedGradient::unscale(at::TensorList gradients, at::Tensor& found_inf,
                              const at::Tensor& inverse_scale) {
  std::shared_ptr<Communicator> comm;
  std::vector<at::Tensor> values;
  for (const at::Tensor& tensor : gradients) {
    ShardedGradient* gradient = of(tensor);
    values.push_back(gradient != nullptr ? gradient->own() : tensor);
    comm = gradient != nullptr ? gradient->shards().comm : comm;
  }
  const auto plain = without_placeholder_kernels();
  std::erase_if(values, [](const at::Tensor& tensor) { return tensor.numel() == 0; });
  if (!values.empty()) {
    at::_amp_foreach_non_finite_check_and_unscale_(values, found_inf, inverse_scale);
  }
  if (comm) {
    agree_on_overflow(*comm, found_inf);
  }
}

}  // namespace isograd

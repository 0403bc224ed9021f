#include "sharding/clipping.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/_foreach_mul.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <isograd/error.h>

#include <algorithm>
#include <cmath>
#include <unordered_set>

#include "base/text.h"
#include "comm/communicator.h"
#include "compat/tensor.h"
#include "device/batches.h"
#include "device/streams.h"
#include "device/tensors.h"
#include "gradients/gradient_accessor.h"
#include "gradients/reducer.h"

namespace isograd {
namespace {

/// The elements of the parameter's gradient that this rank counts. Undefined if there are none.
at::Tensor counted_elements(const at::Tensor& parameter, const ParamLayout& layout,
                            const Optimizer* optimizer, at::ScalarType wide, CopyBatch& copies) {
  const GradientAccessor gradient(parameter);
  const FlatShards* state = layout.state_of(optimizer);
  const std::optional<FlatShards> shards =
      state != nullptr ? std::optional(*state) : gradient.shards();
  if (!gradient.exists()) {
    return {};
  }
  // A sparse gradient with one owner need not be made dense.
  if (parameter.grad().is_sparse() && (!shards || shards->spec.owners() == 1)) {
    const bool counts = layout.is_primary(state) && (!shards || shards->own().size > 0);
    return counts ? parameter.grad().to(wide).coalesce().values() : at::Tensor();
  }
  // On every rank, so that all refuse a gradient that has not been reduced.
  const at::Tensor elements = shards ? gradient.range(*shards, copies) : gradient.values();
  return layout.is_primary(shards ? &*shards : nullptr) ? elements : at::Tensor();
}

/// All elements of a gradient that is not sharded. Undefined if there is no gradient.
at::Tensor whole_elements(const at::Tensor& parameter, at::ScalarType wide) {
  const at::Tensor& gradient = parameter.grad();
  return gradient.defined() && gradient.is_sparse() ? gradient.to(wide).coalesce().values()
                                                    : gradient;
}

/// The ranks that share the parameter's gradient, or null if each has all of it. The layout comes
/// first because it is the same on all ranks, whichever of them have a gradient.
std::shared_ptr<Communicator> sharing_ranks(const at::Tensor& parameter,
                                            const ParamLayout& layout) {
  for (const std::weak_ptr<Reducer>& each : layout.reducers) {
    if (const auto reducer = each.lock(); reducer && reducer->gradient_shards(parameter)) {
      return layout.shard_group ? layout.shard_group : layout.replicas;
    }
  }
  const std::optional<FlatShards> left_over = GradientAccessor(parameter).shards();
  return left_over ? left_over->comm : nullptr;
}

/// As `gradient_norm`. With no `comm` it is local, and the gradients must be whole.
at::Tensor norm_over(Communicator* comm, const std::vector<at::Tensor>& parameters,
                     const NormOptions& options) {
  const double order = options.order;
  if (!(order > 0)) {
    throw UsageError(text("clip_grad_norm needs a positive norm_type, but got ", order, "."));
  }
  const c10::NoGradGuard no_grad;
  std::unordered_set<TensorId> chosen;
  for (const at::Tensor& parameter : options.only.value_or(std::vector<at::Tensor>())) {
    chosen.insert(id_of(parameter));
  }
  c10::Device device = c10::kCPU;
  at::ScalarType dtype = at::kFloat;
  std::vector<at::Tensor> norms;
  // An accelerator takes all at once, and the CPU each while it is still in cache.
  std::vector<at::Tensor> on_device;
  CopyBatch copies;
  for (const at::Tensor& parameter : parameters) {
    const ParamLayout layout = layout_of(parameter);
    if (options.optimizer != nullptr && layout.pipeline && layout.pipeline->stages > 1) {
      throw UsageError(
          "This optimizer has only one stage of a pipeline, so its norm is not the model's. Use "
          "the pipeline's clip_grad_norm.");
    }
    const at::ScalarType wide = widened(stored_dtype(parameter));
    device = parameter.is_cpu() ? device : parameter.device();
    dtype = c10::promoteTypes(dtype, c10::toRealValueType(wide));
    if (!options.only || chosen.contains(id_of(parameter))) {
      const at::Tensor values =
          comm != nullptr ? counted_elements(parameter, layout, options.optimizer, wide, copies)
                          : whole_elements(parameter, wide);
      const bool is_copy =
          !layout.split && options.tensor_ranks != nullptr && options.tensor_ranks->info().rank > 0;
      if (!values.defined() || values.numel() == 0 || is_copy) {
        continue;
      }
      has_streams(values.device())
          ? on_device.push_back(values)
          : norms.push_back(at::linalg_vector_norm(values.to(wide), order));
    }
  }
  copies.finish();
  for (const std::vector<std::size_t>& kind : sort_by_kind(on_device)) {
    const auto alike = c10::fmap(kind, [&](std::size_t index) { return on_device[index]; });
    norms.push_back(at::linalg_vector_norm(norms_of(alike, order).to(at::kDouble), order));
  }
  for (at::Tensor& norm : norms) {
    norm = norm.to(device, dtype);
  }
  norms.insert(norms.begin(), at::zeros({}, at::device(device).dtype(dtype)));
  // In 64 bits, where the power of a finite norm is finite.
  at::Tensor total = at::linalg_vector_norm(at::stack(norms).to(at::kDouble), order);
  const bool largest = std::isinf(order);
  total = (largest ? total : total.pow(order)).to(options.on_cpu ? c10::kCPU : device);
  for (Communicator* ranks : {comm, options.tensor_ranks}) {
    if (ranks != nullptr) {
      ranks->run(Operation::all_reduce(total, largest ? ReduceOp::Max : ReduceOp::Sum),
                 "clip_grad_norm");
    }
  }
  total = largest ? total : total.pow(1 / order);
  return options.on_cpu ? total : total.to(dtype);
}

}  // namespace

at::Tensor gradient_norm(Communicator& comm, const std::vector<at::Tensor>& parameters,
                         const NormOptions& options) {
  return norm_over(&comm, parameters, options);
}

at::Tensor model_gradient_norm(const std::vector<at::Tensor>& parameters, double order) {
  Step::automatic()->await_failed_passes();
  struct Part {
    std::shared_ptr<Communicator> comm;
    std::vector<at::Tensor> parameters;
  };
  // The whole gradients, and then those of each wrapper, in an order that all ranks share.
  std::vector<Part> parts(1);
  bool any_is_wrapped = false;
  bool any_is_unwrapped = false;
  for (const at::Tensor& parameter : parameters) {
    const ParamLayout layout = layout_of(parameter);
    if (layout.pipeline && layout.pipeline->stages > 1) {
      throw UsageError(
          "This model is split into the stages of a pipeline. Give clip_grad_norm the pipeline.");
    }
    if (parameter.requires_grad()) {
      (layout.reducers.empty() ? any_is_unwrapped : any_is_wrapped) = true;
    }
    const std::shared_ptr<Communicator> comm = sharing_ranks(parameter, layout);
    const auto found = std::ranges::find(parts, comm, &Part::comm);
    (found != parts.end() ? *found : parts.emplace_back(Part{comm}))
        .parameters.push_back(parameter);
  }
  if (any_is_wrapped && any_is_unwrapped) {
    throw UsageError(
        "A wrapper averages only some of the gradients to clip, so the ranks may find different "
        "norms. Clip a module that has only those, or freeze the other parameters.");
  }
  std::vector<at::Tensor> norms;
  c10::Device device = c10::kCPU;
  const std::shared_ptr<Communicator> tensor_ranks = tensor_ranks_of(parameters);
  for (const Part& part : parts) {
    norms.push_back(norm_over(part.comm.get(), part.parameters,
                              {.order = order, .tensor_ranks = tensor_ranks.get()}));
    device = norms.back().is_cpu() ? device : norms.back().device();
  }
  const at::Tensor all =
      at::stack(c10::fmap(norms, [&](const at::Tensor& norm) { return norm.to(device); }));
  return at::linalg_vector_norm(all.to(at::kDouble), order).to(all.scalar_type());
}

void clip_gradients(const std::vector<at::Tensor>& parameters, const at::Tensor& norm,
                    double max_norm) {
  if (!(max_norm >= 0)) {
    throw UsageError(text("clip_grad_norm needs a max_norm of 0 or more, but got ", max_norm, "."));
  }
  if (std::isinf(max_norm)) {
    return;
  }
  const c10::NoGradGuard no_grad;
  const at::Tensor factor = ((norm + 1e-6).reciprocal() * max_norm).clamp_max(1);
  const std::vector<at::Tensor> values =
      c10::fmap(parameters, [](const at::Tensor& each) { return GradientAccessor(each).values(); });
  for (const std::vector<std::size_t>& kind : sort_by_kind(values)) {
    const auto alike = c10::fmap(kind, [&](std::size_t index) { return values[index]; });
    const at::Tensor& first = alike.front();
    // An accelerator's multi-tensor kernel needs one dtype. Its `mul_` would round the factor too.
    at::_foreach_mul_(
        alike, factor.to(first.device(),
                         has_streams(first.device()) ? first.scalar_type() : factor.scalar_type()));
  }
}

}  // namespace isograd

#include "verify/step_model.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <c10/util/accumulate.h>
#include <isograd/error.h>

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "comm/communicator.h"
#include "compat/storage.h"
#include "compat/tensor.h"
#include "gradients/gradient_accessor.h"
#include "gradients/param_layout.h"
#include "sharding/sharded_param.h"
#include "verify/measures.h"

namespace isograd::verification {
namespace {

Piece piece_of(const LocalPart& part) {
  at::Tensor elements = part.elements;
  if (elements.defined() && part.tensor.is_complex()) {
    elements = ((2 * elements).unsqueeze(1) + at::arange(2)).flatten();
  }
  return {values_of(part.tensor), elements, part.tensor.scalar_type()};
}

}  // namespace

StepModel::StepModel(ModelUnderTest& tested, const Model& whole)
    : tested_(tested), got_gradient_(std::make_shared<decltype(got_gradient_)::element_type>()) {
  const std::vector<at::Tensor> listed = whole.tensors().parameters;
  const std::vector<std::string> names = whole.names().parameters;
  std::unordered_map<TensorId, std::size_t> indices;
  for (std::size_t place = 0; place < listed.size(); ++place) {
    const auto [entry, is_new] = indices.try_emplace(id_of(listed[place]), parameters_.size());
    if (is_new) {
      parameters_.push_back({.sizes = listed[place].sizes().vec()});
    }
    parameters_[entry->second].names.push_back(names[place]);
    got_gradient_->try_emplace(names[place], false);
  }
  for (const std::string& name : tested.model().names().parameters) {
    if (!got_gradient_->contains(name)) {
      throw UsageError(text("verify got a parallel model with the parameter ", name,
                            ", which the whole model lacks. Give both the same names."));
    }
  }
}

void StepModel::take_values_of(const Model& whole) const {
  const std::vector<at::Tensor> sources = whole.distinct_parameters();
  for (std::size_t index = 0; index < sources.size(); ++index) {
    for (const at::Tensor& copy : copies(index)) {
      const std::string& name = parameters_[index].names.front();
      if (copy.is_same(sources[index])) {
        throw UsageError(text("verify got the parameter ", name,
                              " twice. The factory must make a new model each time."));
      }
      if (is_sealed(copy) || copy.is_meta()) {
        throw UsageError(text("verify cannot write to the parameter ", name,
                              ". Give it memory in the factory, and shard it in the step."));
      }
      const auto [local, elements] = locate(index, copy, copy, std::nullopt);
      const at::Tensor all = sources[index].detach().to(local.device(), local.scalar_type());
      take_values(local, elements.defined()
                             ? all.take(elements.to(all.device())).view(local.sizes())
                             : all);
      copy.mutable_grad().reset();
    }
  }
  const std::vector<at::Tensor> buffers = whole.tensors().buffers;
  const std::vector<std::string> names = whole.names().buffers;
  const std::vector<at::Tensor> own = tested_.model().tensors().buffers;
  const std::vector<std::string> own_names = tested_.model().names().buffers;
  for (std::size_t index = 0; index < own.size(); ++index) {
    if (const auto found = std::ranges::find(names, own_names[index]); found != names.end()) {
      take_values(own[index], buffers[found - names.begin()]);
    }
  }
}

void StepModel::watch_gradients() {
  tested_.watch_gradients([flags = got_gradient_](const std::string& name, const at::Tensor& copy) {
    // A pipeline drops the gradient of a transmitted copy on purpose.
    const std::optional<ParamLayout::PipelineStage> stage = layout_of(copy).pipeline;
    if (const auto flag = flags->find(name); flag != flags->end()) {
      flag->second = !stage || !stage->is_transmitted;
    }
  });
}

std::vector<at::Tensor> StepModel::copies(std::size_t parameter) const {
  std::vector<at::Tensor> distinct;
  for (const std::string& name : parameters_[parameter].names) {
    const at::Tensor copy = tested_.parameter(name);
    const auto is_copy = [&](const at::Tensor& other) { return other.is_same(copy); };
    if (copy.defined() && std::ranges::none_of(distinct, is_copy)) {
      distinct.push_back(copy);
    }
  }
  return distinct;
}

bool StepModel::has_lost_gradient(std::size_t parameter) const {
  return std::ranges::any_of(parameters_[parameter].names, [&](const std::string& name) {
    return got_gradient_->at(name) && !tested_.parameter(name).grad().defined();
  });
}

Piece StepModel::gradient(std::size_t parameter, const at::Tensor& copy) const {
  const GradientAccessor gradient(copy);
  return piece_of(locate(parameter, copy, gradient.values(), gradient.first_own_element()));
}

Piece StepModel::weight(std::size_t parameter, const at::Tensor& copy) const {
  const std::optional<FlatShards> shards = layout_of(copy).weights;
  return piece_of(locate(parameter, copy, local_weights(copy),
                         shards ? std::optional(shards->own().begin) : std::nullopt));
}

LocalPart StepModel::locate(std::size_t parameter, const at::Tensor& copy, const at::Tensor& local,
                            std::optional<std::int64_t> begin) const {
  const auto& [names, sizes] = parameters_[parameter];
  const std::optional<LocalPart> of_dtensor = tested_.local_part(local);
  const std::optional<ParamLayout::DimSplit> split =
      of_dtensor ? std::nullopt : layout_of(copy).split;
  if (const auto full = split ? split->full_sizes(copy.sizes()) : copy.sizes().vec();
      full != sizes) {
    throw UsageError(text("The step's ", names.front(), " has the sizes ", at::IntArrayRef(full),
                          ", but the whole model's has ", at::IntArrayRef(sizes),
                          ". verify can place a slice only if it is a DTensor, or comes from "
                          "isograd's tensor parallelism."));
  }
  if (of_dtensor) {
    return *of_dtensor;
  }
  if (!split) {
    return {local, begin ? at::arange(*begin, *begin + local.numel()) : at::Tensor()};
  }
  const at::Tensor slice = at::arange(c10::multiply_integers(sizes))
                               .view(sizes)
                               .narrow(split->dim, split->offset, copy.size(split->dim))
                               .flatten();
  return {local, slice.narrow(0, local.numel() > 0 ? begin.value_or(0) : 0, local.numel())};
}

bool is_split(const ModelUnderTest& tested, const at::Tensor& parameter) {
  const std::optional<ParamLayout::DimSplit> split = layout_of(parameter).split;
  return (split && split->comm->info().size() > 1) || tested.local_part(parameter).has_value();
}

}  // namespace isograd::verification

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <isograd/error.h>
#include <isograd/pipeline.h>
#include <torch/nn/modules/container/sequential.h>

#include <map>
#include <tuple>

#include "base/text.h"
#include "comm/agreement.h"
#include "compat/tensor.h"
#include "device/random.h"
#include "pipeline/chain.h"
#include "pipeline/executor.h"
#include "pipeline/internals.h"
#include "sharding/torch_optimizer.h"

namespace isograd {
namespace {

using torch::nn::AnyModule;
using torch::nn::AnyValue;
using Pair = std::tuple<at::Tensor, at::Tensor>;
using Triple = std::tuple<at::Tensor, at::Tensor, at::Tensor>;
using Quadruple = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

/// A layer's result as tensors, and whether it was a vector.
std::pair<Tensors, bool> unwrap(AnyValue& value) {
  const auto listed = [](const auto&... tensors) { return std::pair(Tensors{tensors...}, false); };
  if (const auto* tensor = value.try_get<at::Tensor>()) {
    return listed(*tensor);
  }
  if (const auto* tensors = value.try_get<Tensors>()) {
    return {*tensors, true};
  }
  if (const auto* pair = value.try_get<Pair>()) {
    return std::apply(listed, *pair);
  }
  if (const auto* triple = value.try_get<Triple>()) {
    return std::apply(listed, *triple);
  }
  if (const auto* quadruple = value.try_get<Quadruple>()) {
    return std::apply(listed, *quadruple);
  }
  throw UsageError(text("A stage or a sharded layer ends with a ",
                        c10::demangle(value.type_info().name()),
                        ". Return a tensor, a vector of tensors, or a tuple of two to four."));
}

AnyValue wrap(const Tensors& t, bool as_vector) {
  return as_vector       ? AnyValue(Tensors(t))
         : t.size() == 1 ? AnyValue(at::Tensor(t[0]))
         : t.size() == 2 ? AnyValue(Pair(t[0], t[1]))
         : t.size() == 3 ? AnyValue(Triple(t[0], t[1], t[2]))
                         : AnyValue(Quadruple(t[0], t[1], t[2], t[3]));
}

LayerTensors tensors_of(const AnyModule& layer, const std::string& name) {
  const auto parameters = layer.ptr()->named_parameters();
  const auto buffers = layer.ptr()->named_buffers();
  const auto prefixed = [&](const std::string& key) { return text(name, ".", key); };
  return {{parameters.values(), buffers.values()},
          {c10::fmap(parameters.keys(), prefixed), c10::fmap(buffers.keys(), prefixed)}};
}

/// The parameters that the layer's factory takes from elsewhere. To find them, this builds the
/// layer once and drops it: only borrowed parameters survive that.
std::vector<at::Tensor> borrowed_by(const Pipeline::Layer& layer) {
  const std::vector<at::Tensor> state = random_state(c10::kCPU);
  std::vector<WeakTensor> seen;
  for (const at::Tensor& parameter : PipelineInternals::build(layer).ptr()->parameters()) {
    seen.emplace_back(parameter);
  }
  set_random_state(c10::kCPU, state);
  std::vector<at::Tensor> borrowed;
  for (const WeakTensor& parameter : seen) {
    if (at::Tensor alive = parameter.lock(); alive.defined()) {
      borrowed.push_back(std::move(alive));
    }
  }
  return borrowed;
}

at::Tensor as_loss(double value) {
  return at::full({}, value, at::kDouble);
}

}  // namespace

struct Pipeline::State {
  State(const std::vector<Layer>& layers, const std::vector<std::string>& names,
        LossFunction function, const Group& group, const PipelineOptions& options)
      : loss(std::move(function)) {
    const PipelineTopology topology(Internals::comm(group), options);
    std::vector<std::optional<LayerTensors>> tensors(layers.size());
    for (std::size_t index = 0; index < layers.size(); ++index) {
      if (const AnyModule& module = PipelineInternals::module(layers[index]); !module.is_empty()) {
        tensors[index] = tensors_of(module, names[index]);
      }
    }
    const std::vector<int> assigned = topology.assign(weigh(tensors), options.balance);
    std::vector<StageTensor> own;
    all_or_none(*topology.world, "build its layers", [&] {
      for (std::size_t index = 0; index < layers.size(); ++index) {
        if (topology.stage_of(assigned[index]) != topology.stage) {
          continue;
        }
        AnyModule module = PipelineInternals::module(layers[index]);
        if (module.is_empty()) {
          std::vector<at::Tensor> borrowed = borrowed_by(layers[index]);
          module = PipelineInternals::build(layers[index]);
          tensors[index] = tensors_of(module, names[index]);
          tensors[index]->is_local = true;
          tensors[index]->borrowed = std::move(borrowed);
        }
        if (options.device) {
          module.ptr()->to(*options.device);
        }
        paths.emplace(module.ptr().get(), names[index]);
        for (const auto& inner :
             module.ptr()->named_modules(names[index], /*include_self=*/false)) {
          paths.emplace(inner.value().get(), inner.key());
        }
        virtual_stages[assigned[index]].push_back(std::move(module));
      }
      own = stage_tensors_of(tensors, assigned, topology);
    });
    executor = std::make_shared<Executor>(topology, std::move(own), assigned, options);
  }

  /// Gathers the layer's weights for the call, if it is a unit.
  AnyValue call(AnyModule& layer, AnyValue input) const {
    if (!units.contains(layer.ptr().get())) {
      return layer.any_forward(std::move(input));
    }
    std::vector<UnshardScope::Target> targets =
        UnshardScope::targets_of(layer.ptr()->parameters(), layer.ptr().get());
    std::erase_if(targets, [&](const auto& each) {
      return each.first->identity(each.second) != layer.ptr().get();
    });
    UnshardScope scope(targets, Unsharder::Purpose::Call);
    AnyValue result = layer.any_forward(std::move(input));
    auto [outputs, is_vector] = unwrap(result);
    std::ranges::transform(outputs, outputs.begin(), UnshardScope::copy_if_sharded);
    scope.end(outputs);
    return wrap(outputs, is_vector);
  }

  /// Runs one virtual stage. A message between two of them has one extra tensor at its end, which
  /// is defined if the layer returned a vector, so that the next layer gets the same type.
  Tensors compute(int virtual_stage, Tensors inputs) {
    bool as_vector = inputs.size() != 1;
    if (virtual_stage > 0) {
      as_vector = inputs.back().defined();
      inputs.pop_back();
    }
    AnyValue value = wrap(inputs, as_vector);
    for (AnyModule& layer : virtual_stages.at(virtual_stage)) {
      value = call(layer, std::move(value));
    }
    auto [outputs, is_vector] = unwrap(value);
    if (virtual_stage + 1 < executor->topology().virtual_stages()) {
      outputs.push_back(is_vector ? at::empty({0}) : at::Tensor());
    }
    return outputs;
  }

  Workload workload(const Batch& inputs, const Batch* targets) {
    return {
        inputs, targets != nullptr ? *targets : Batch(Tensors()),
        [this](int virtual_stage, const Tensors& given) { return compute(virtual_stage, given); },
        targets != nullptr ? loss.function_ : nullptr};
  }

  LossFunction loss;
  std::map<int, std::vector<AnyModule>> virtual_stages;
  /// Where each module of this rank's layers is in the unsplit model.
  std::multimap<const torch::nn::Module*, std::string> paths;
  std::set<const torch::nn::Module*> units;
  std::shared_ptr<Executor> executor;
};

std::shared_ptr<const StageDescription> PipelineInternals::description(const Pipeline& pipeline) {
  return share_description(pipeline.state_->executor);
}

Pipeline::Pipeline(const torch::nn::Sequential& model, LossFunction loss, const Group& group,
                   const PipelineOptions& options)
    : state_(std::make_shared<State>(std::vector<Layer>(model->begin(), model->end()),
                                     model->named_children().keys(), std::move(loss), group,
                                     options)) {}

Pipeline::Pipeline(const std::vector<Layer>& layers, LossFunction loss, const Group& group,
                   const PipelineOptions& options) {
  std::vector<std::string> names;
  while (names.size() < layers.size()) {
    names.push_back(std::to_string(names.size()));
  }
  state_ = std::make_shared<State>(layers, names, std::move(loss), group, options);
}

int Pipeline::stage() const {
  return state_->executor->topology().stage;
}

int Pipeline::stages() const {
  return state_->executor->topology().stages;
}

int Pipeline::replica() const {
  return state_->executor->topology().replica;
}

int Pipeline::replicas() const {
  return state_->executor->topology().replicas;
}

Group Pipeline::data_group() const {
  return Internals::group(state_->executor->description().replicas);
}

torch::OrderedDict<std::string, at::Tensor> Pipeline::named_parameters() const {
  torch::OrderedDict<std::string, at::Tensor> parameters;
  for (const StageTensor& used : state_->executor->description().tensors) {
    if (!used.is_buffer && used.is_own) {
      parameters.insert(used.names.front(), used.tensor);
    }
  }
  return parameters;
}

Tensors Pipeline::parameters() const {
  return named_parameters().values();
}

void Pipeline::train(bool on) {
  for (const auto& [virtual_stage, layers] : state_->virtual_stages) {
    for (const AnyModule& layer : layers) {
      layer.ptr()->train(on);
    }
  }
}

void Pipeline::shard(ShardedOptimizer& optimizer,
                     const std::vector<std::shared_ptr<torch::nn::Module>>& shard_parameters,
                     std::int64_t keep_bytes) {
  std::vector<UnitSpec> units;
  for (const auto& module : shard_parameters) {
    UnitSpec& unit = units.emplace_back(UnitSpec{module.get()});
    for (auto [place, end] = state_->paths.equal_range(module.get()); place != end; ++place) {
      unit.paths.push_back(place->second);
    }
  }
  state_->executor->shard(ShardingInternals::impl(optimizer), std::move(units), keep_bytes);
  for (const auto& module : shard_parameters) {
    state_->units.insert(module.get());
  }
}

at::Tensor Pipeline::forward_backward(const Batch& inputs, const Batch& targets,
                                      double loss_scale) {
  return as_loss(
      state_->executor->forward_backward(state_->workload(inputs, &targets), loss_scale));
}

at::Tensor Pipeline::evaluate(const Batch& inputs, const Batch& targets) {
  return as_loss(state_->executor->evaluate(state_->workload(inputs, &targets)));
}

Tensors Pipeline::forward(const Batch& inputs) {
  return state_->executor->forward(state_->workload(inputs, nullptr));
}

at::Tensor Pipeline::clip_grad_norm(double max_norm, double norm_type) {
  return state_->executor->clip_grad_norm(max_norm, norm_type);
}

}  // namespace isograd

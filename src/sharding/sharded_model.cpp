#include "sharding/sharded_model.h"

#include <ATen/ops/empty.h>
#include <isograd/error.h>

#include <algorithm>
#include <functional>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "base/text.h"
#include "comm/agreement.h"
#include "comm/transients.h"
#include "device/streams.h"
#include "gradients/replicas.h"
#include "sharding/aliasing.h"
#include "sharding/partitioner.h"

namespace isograd {
namespace {

/// The floating-point parameters that `param_dtype` applies to. Those of a batch norm are left out:
/// its kernels take inputs of 16 bits, but need the weights in the dtype of the running statistics.
std::unordered_set<TensorId> parameters_to_cast(const Model& model) {
  const std::vector<at::Tensor> tensors = model.tensors().parameters;
  const auto [names, buffer_names] = model.names();
  const std::unordered_set<std::string> buffers(buffer_names.begin(), buffer_names.end());
  std::unordered_set<TensorId> chosen;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const std::string module = names[index].substr(0, names[index].rfind('.') + 1);
    if (tensors[index].is_floating_point() && !buffers.contains(module + "running_mean")) {
      chosen.insert(id_of(tensors[index]));
    }
  }
  return chosen;
}

/// Weights are cast as they are gathered, so a whole parameter would keep its dtype.
void refuse_whole_parameters(std::unordered_set<TensorId> to_cast,
                             const std::vector<NamedUnit>& units,
                             const ParameterSnapshot& snapshot) {
  for (const NamedUnit& unit : units) {
    for (const at::Tensor& parameter : unit.module.parameters) {
      to_cast.erase(id_of(parameter));
    }
  }
  for (std::size_t index = 0; index < snapshot.parameters().size(); ++index) {
    if (to_cast.contains(id_of(snapshot.parameters()[index]))) {
      throw UsageError(text("param_dtype applies only to sharded parameters, but ",
                            snapshot.name(index),
                            " would stay whole. Add the model itself to shard_parameters, or leave "
                            "param_dtype out and use autocast."));
    }
  }
}

void check_optimizers(const std::vector<std::shared_ptr<ShardedOptimizerImpl>>& optimizers,
                      const ParameterSnapshot& snapshot) {
  if (optimizers.empty()) {
    throw UsageError("A sharded model needs at least one ShardedOptimizer.");
  }
  std::vector<bool> trains(optimizers.size());
  for (std::size_t parameter = 0; parameter < snapshot.parameters().size(); ++parameter) {
    const ParamLayout layout = layout_of(snapshot.parameters()[parameter]);
    int owners = 0;
    for (std::size_t index = 0; index < optimizers.size(); ++index) {
      if (layout.state_of(optimizers[index].get()) != nullptr) {
        trains[index] = true;
        ++owners;
      }
    }
    if (owners > 1) {
      throw UsageError(text("The parameter ", snapshot.name(parameter),
                            " is in several of the optimizers. Give it to one."));
    }
  }
  for (std::size_t index = 0; index < optimizers.size(); ++index) {
    if (optimizers[index]->comm()->info().members != optimizers.front()->comm()->info().members) {
      throw UsageError("The optimizers of one model must have the same group.");
    }
    if (!trains[index] && !optimizers[index]->parameters().empty()) {
      throw UsageError("The ShardedOptimizer has none of this model's parameters.");
    }
  }
}

/// Sharding gives a parameter new memory, which another tensor of the model would no longer share.
void refuse_aliases(const Model& model,
                    const std::function<bool(const at::Tensor&)>& will_be_sharded) {
  auto [tensors, buffers] = model.tensors();
  auto [names, buffer_names] = model.names();
  tensors.insert(tensors.end(), buffers.begin(), buffers.end());
  names.insert(names.end(), buffer_names.begin(), buffer_names.end());
  if (const auto aliases = find_aliases(tensors, [&](std::size_t first, std::size_t second) {
        const at::Tensor& one = tensors[first];
        const at::Tensor& other = tensors[second];
        return !one.is_same(other) && (one.requires_grad() || other.requires_grad()) &&
               (will_be_sharded(one) || will_be_sharded(other));
      })) {
    throw UsageError(text(
        names[aliases->first], " and ", names[aliases->second],
        " share memory, which sharding would separate. To tie weights, use one parameter in both "
        "places, and transpose it in forward if need be."));
  }
}

/// Collective. For weights that each group of hybrid sharding has sharded by itself: gives all
/// groups those of the first.
void share_shards(const std::vector<at::Tensor>& parameters, Communicator& copies) {
  std::vector<at::Tensor> ranges;
  for (const at::Tensor& parameter : parameters) {
    if (layout_of(parameter).weights) {
      ranges.push_back(local_weights_to_write(parameter));
    }
  }
  copies.run("the broadcast of the model",
             [&](const CallScope& scope) { broadcast_tensors(scope, ranges, 0); });
}

/// The first forward pass may use any stream.
void synchronize_on(c10::Device device) {
  if (has_streams(device)) {
    synchronize(current_stream(device), Safeguard::Result);
  }
}

std::vector<NamedUnit> units_for(const Model& model, const std::vector<UnitSpec>& listed,
                                 const ReducerOptions& options) {
  return units_of(model, listed,
                  options.param_dtype ? SharedParameters::MoveOut : SharedParameters::StayWhole);
}

}  // namespace

std::vector<NamedUnit> units_of(const Model& model, const std::vector<UnitSpec>& listed,
                                SharedParameters shared) {
  std::map<std::string, std::size_t> by_path;
  std::vector<NamedUnit> units;
  for (const UnitSpec& module : listed) {
    if (module.paths.empty()) {
      throw UsageError(text("Entry ", units.size(),
                            " of shard_parameters is not a module of the model. List submodules."));
    }
    for (const std::string& path : module.paths) {
      by_path.emplace(path, units.size());
    }
    const std::string& path = module.paths.front();
    units.push_back({{.identity = module.identity,
                      .name = path.empty() ? "the whole model" : "the module " + path,
                      .path = path}});
  }
  const auto units_around = [&](std::string path) {
    std::vector<std::size_t> around;
    do {
      const std::size_t dot = path.rfind('.');
      path.resize(dot == std::string::npos ? 0 : dot);
      if (const auto found = by_path.find(path); found != by_path.end()) {
        around.push_back(found->second);
      }
    } while (!path.empty());
    return around;
  };

  const std::vector<at::Tensor> tensors = model.tensors().parameters;
  const std::vector<std::string> names = model.names().parameters;
  // For each parameter, the units that suit all of its uses so far, from the innermost on.
  std::unordered_map<TensorId, std::vector<std::size_t>> homes;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    std::vector<std::size_t> around = units_around(names[index]);
    if (around.size() > 1 && shared == SharedParameters::StayWhole &&
        !layout_of(tensors[index]).weights) {
      around.resize(1);
    }
    std::erase_if(homes.emplace(id_of(tensors[index]), around).first->second,
                  [&](std::size_t unit) { return std::ranges::count(around, unit) == 0; });
  }
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const auto home = homes.extract(id_of(tensors[index]));
    if (home && !home.mapped().empty()) {
      NamedUnit& unit = units[home.mapped().front()];
      unit.module.parameters.push_back(tensors[index]);
      unit.names.push_back(names[index]);
    } else if (home && layout_of(tensors[index]).weights) {
      throw UsageError(text("The parameter ", names[index],
                            " is sharded already, so shard_parameters must list one module that "
                            "holds all of its uses."));
    }
  }
  std::erase_if(units, [](const NamedUnit& unit) { return unit.names.empty(); });
  return units;
}

void check_shardable(const Model& model,
                     const std::vector<std::shared_ptr<ShardedOptimizerImpl>>& optimizers,
                     const std::vector<UnitSpec>& listed, const ReducerOptions& options) {
  for (const auto& optimizer : optimizers) {
    optimizer->follow_groups();
  }
  const ParameterSnapshot snapshot(model);
  check_optimizers(optimizers, snapshot);
  const std::vector<NamedUnit> units = units_for(model, listed, options);
  if (options.param_dtype) {
    refuse_whole_parameters(parameters_to_cast(model), units, snapshot);
  }
  if (!units.empty()) {
    refuse_aliases(model, [&](const at::Tensor& tensor) {
      return std::ranges::any_of(units, [&](const NamedUnit& unit) {
        return std::ranges::any_of(unit.module.parameters,
                                   [&](const at::Tensor& each) { return each.is_same(tensor); });
      });
    });
  }
}

std::shared_ptr<Reducer> shard_model(
    std::unique_ptr<Model> model,
    const std::vector<std::shared_ptr<ShardedOptimizerImpl>>& optimizers,
    const std::vector<UnitSpec>& listed, ReducerOptions options) {
  check_shardable(*model, optimizers, listed, options);
  const ParameterSnapshot snapshot(*model);
  const std::vector<NamedUnit> units = units_for(*model, listed, options);
  const std::unordered_set<TensorId> to_cast = parameters_to_cast(*model);

  std::shared_ptr<Communicator> comm = optimizers.front()->comm();
  options.optimizers.assign(optimizers.begin(), optimizers.end());
  auto reducer = Reducer::create(std::move(model), [comm] { return comm; }, options);
  reducer->connect();

  std::vector<std::string> lines;
  lines.reserve(units.size());
  for (const NamedUnit& unit : units) {
    lines.push_back(text(unit.module.name, " in shard_parameters"));
  }
  comm->run(kModelComparison, [&](const CallScope& scope) {
    require_equal(scope, lines, "List the same modules, in the same order, on every rank.");
  });
  if (reducer->hybrid() && options.share_initial_parameters) {
    share_shards(snapshot.parameters(), *reducer->hybrid()->copies);
  }

  Partitioner partitioner(comm->info().size(), Partitioner::Cut::Slices);
  std::vector<Unsharder::UnitParameters> modules;
  for (const auto& [module, names] : units) {
    for (std::size_t index = 0; index < names.size(); ++index) {
      const at::Tensor& parameter = module.parameters[index];
      if (const std::optional<FlatShards> weights = layout_of(parameter).weights) {
        check_same_ranks(*weights, *comm);
        continue;
      }
      const std::optional<ShardSpec> spec = reducer->gradient_shards(parameter);
      ShardedParam::create(parameter, names[index],
                           {comm, spec ? *spec : partitioner.assign(parameter.numel())});
    }
    modules.push_back(module);
  }
  if (!modules.empty()) {
    reducer->set_gate(Unsharder::create(modules, *comm, reducer));
    for (const Unsharder::UnitParameters& module : modules) {
      for (const at::Tensor& parameter : module.parameters) {
        ShardedParam::of(parameter)->set_compute_dtype(
            parameter, to_cast.contains(id_of(parameter)) ? options.param_dtype : std::nullopt);
      }
    }
    synchronize_on(snapshot.device());
    // The optimizers still refer to the whole weights, which this frees.
    for (const auto& optimizer : optimizers) {
      optimizer->follow_groups();
    }
    release_freed_memory();
  }
  return reducer;
}

void shard_weights(const Model& part, const std::string& path,
                   const std::shared_ptr<Communicator>& comm) {
  const ParameterSnapshot snapshot(part);
  refuse_aliases(part, [](const at::Tensor&) { return true; });
  comm->run(kModelComparison, [&](const CallScope& scope) {
    require_equal(scope, describe_parameters(snapshot), "Build the same model on every rank.");
    broadcast_tensors(scope, snapshot.parameters(), 0);
  });
  Partitioner partitioner(comm->info().size(), Partitioner::Cut::Slices);
  for (std::size_t index = 0; index < snapshot.parameters().size(); ++index) {
    if (const at::Tensor& parameter = snapshot.parameters()[index]; !layout_of(parameter).weights) {
      ShardedParam::create(parameter, text(path, path.empty() ? "" : ".", snapshot.name(index)),
                           {comm, partitioner.assign(parameter.numel())});
    }
  }
  synchronize_on(snapshot.device());
}

void shard_blank_weights(const Model& model, const std::vector<UnitSpec>& listed,
                         const std::vector<at::Tensor>& blank,
                         const std::shared_ptr<Communicator>& comm) {
  std::unordered_map<TensorId, std::string> in_units;
  for (const auto& [module, names] : units_for(model, listed, {})) {
    for (std::size_t index = 0; index < names.size(); ++index) {
      in_units.emplace(id_of(module.parameters[index]), names[index]);
    }
  }
  Partitioner partitioner(comm->info().size(), Partitioner::Cut::Slices);
  for (const at::Tensor& parameter : blank) {
    // Sharding frees this before anything writes to it, so on the CPU it never becomes resident.
    parameter.set_data(at::empty(parameter.sizes(), parameter.options()));
    if (const auto name = in_units.find(id_of(parameter)); name != in_units.end()) {
      ShardedParam::create(parameter, name->second, {comm, partitioner.assign(parameter.numel())});
    }
  }
}

}  // namespace isograd

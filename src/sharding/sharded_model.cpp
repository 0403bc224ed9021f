#include "sharding/sharded_model.h"

#include <isograd/error.h>

#include <algorithm>
#include <map>
#include <unordered_map>

#include "base/text.h"
#include "comm/agreement.h"
#include "device/streams.h"
#include "gradients/replicas.h"
#include "sharding/partitioner.h"

namespace isograd {
namespace {

constexpr const char* kModelComparison = "the comparison of the models";

class ShardedModel final : public Sharding {
 public:
  explicit ShardedModel(std::vector<std::shared_ptr<ShardedOptimizerImpl>> optimizers)
      : optimizers_(std::move(optimizers)) {}

  [[nodiscard]] std::optional<ShardSpec> spec_of(const at::Tensor& parameter) const override {
    for (const auto& optimizer : optimizers_) {
      if (const auto spec = optimizer->spec_of(parameter)) {
        return spec;
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] std::uint64_t edition() const override {
    std::uint64_t parameters = 0;
    for (const auto& optimizer : optimizers_) {
      parameters += optimizer->size();
    }
    return parameters;
  }

  [[nodiscard]] bool gathers() const override { return unsharder != nullptr; }
  void end_pass() override { unsharder->end_pass(); }
  void abort_pass() override { unsharder->abort_pass(); }

  /// Has the optimizers let go of the whole weights that have been sharded.
  void follow_weights() const {
    for (const auto& optimizer : optimizers_) {
      optimizer->follow_groups();
    }
  }

  std::shared_ptr<Unsharder> unsharder;

 private:
  std::vector<std::shared_ptr<ShardedOptimizerImpl>> optimizers_;
};

struct Unit {
  Unsharder::Module module;
  std::vector<std::string> names;
};

std::string name_of(const UnitSpec& module) {
  return module.paths.front().empty() ? "the whole model" : "the module " + module.paths.front();
}

/// Leaves out the listed modules that have no parameter of their own.
std::vector<Unit> units_of(const Model& model, const std::vector<UnitSpec>& listed) {
  std::map<std::string, std::size_t> by_path;
  std::vector<Unit> units;
  for (const UnitSpec& module : listed) {
    if (module.paths.empty()) {
      throw UsageError(text("Entry ", units.size(),
                            " of shard_parameters is not a module of the model. List submodules."));
    }
    for (const std::string& path : module.paths) {
      by_path.emplace(path, units.size());
    }
    units.push_back({{module.identity, name_of(module)}});
  }
  const auto nearest = [&](std::string path) {
    do {
      const std::size_t dot = path.rfind('.');
      path.resize(dot == std::string::npos ? 0 : dot);
    } while (!path.empty() && !by_path.contains(path));
    return by_path.contains(path) ? by_path[path] : units.size();
  };

  const std::vector<at::Tensor> tensors = model.tensors().parameters;
  const std::vector<std::string> names = model.names().parameters;
  std::unordered_map<const c10::TensorImpl*, std::size_t> homes;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const std::size_t unit = nearest(names[index]);
    std::size_t& home = homes.emplace(tensors[index].unsafeGetTensorImpl(), unit).first->second;
    home = home == unit ? unit : units.size();
  }
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const auto home = homes.extract(tensors[index].unsafeGetTensorImpl());
    if (home && home.mapped() < units.size()) {
      units[home.mapped()].module.parameters.push_back(tensors[index]);
      units[home.mapped()].names.push_back(names[index]);
    } else if (home && ShardedParam::of(tensors[index]) != nullptr) {
      throw UsageError(text("The parameter ", names[index],
                            " is sharded already, so shard_parameters must list one module that "
                            "holds all of its uses."));
    }
  }
  std::erase_if(units, [](const Unit& unit) { return unit.names.empty(); });
  return units;
}

void check_optimizers(const std::vector<std::shared_ptr<ShardedOptimizerImpl>>& optimizers,
                      const ParameterSnapshot& snapshot) {
  if (optimizers.empty()) {
    throw UsageError("A sharded model needs at least one ShardedOptimizer.");
  }
  std::vector<bool> trains(optimizers.size());
  for (std::size_t parameter = 0; parameter < snapshot.parameters().size(); ++parameter) {
    int owners = 0;
    for (std::size_t index = 0; index < optimizers.size(); ++index) {
      if (optimizers[index]->spec_of(snapshot.parameters()[parameter])) {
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
    if (!trains[index] && optimizers[index]->size() > 0) {
      throw UsageError("The ShardedOptimizer has none of this model's parameters.");
    }
  }
}

void split_weights(const at::Tensor& parameter, const std::string& name, const ShardSpec& spec,
                   const std::shared_ptr<Communicator>& comm) {
  if (is_lazy(parameter.device())) {
    throw UsageError(text("The parameter ", name, " is on a lazy device, and cannot be sharded."));
  }
  ShardedParam::create(parameter, name, spec, comm);
}

/// The first forward pass may use any stream.
void finish_on(c10::Device device) {
  if (has_streams(device)) {
    synchronize(current_stream(device), Safeguard::Result);
  }
}

}  // namespace

std::shared_ptr<Reducer> shard_model(std::unique_ptr<Model> model,
                                     std::vector<std::shared_ptr<ShardedOptimizerImpl>> optimizers,
                                     const std::vector<UnitSpec>& listed, ReducerOptions options) {
  for (const auto& optimizer : optimizers) {
    optimizer->follow_groups();
  }
  const ParameterSnapshot snapshot(*model);
  check_optimizers(optimizers, snapshot);
  const std::vector<Unit> units = units_of(*model, listed);
  std::shared_ptr<Communicator> comm = optimizers.front()->comm();
  const auto sharding = std::make_shared<ShardedModel>(std::move(optimizers));
  options.sharding = sharding;
  auto reducer = Reducer::create(std::move(model), [comm] { return comm; }, options);
  reducer->connect();

  std::vector<std::string> lines;
  lines.reserve(units.size());
  for (const Unit& unit : units) {
    lines.push_back(text(unit.module.name, " in shard_parameters"));
  }
  comm->run(kModelComparison, [&](const CallScope& scope) {
    require_equal(scope, lines, "List the same modules, in the same order, on every rank.");
  });
  Partitioner partitioner(comm->info().size(), Partitioner::Cut::Slices);
  std::vector<Unsharder::Module> modules;
  for (const auto& [module, names] : units) {
    for (std::size_t index = 0; index < names.size(); ++index) {
      const at::Tensor& parameter = module.parameters[index];
      if (const ShardedParam* weights = ShardedParam::of(parameter)) {
        check_same_ranks(*weights, *comm);
        continue;
      }
      const std::optional<ShardSpec> spec = sharding->spec_of(parameter);
      split_weights(parameter, names[index], spec ? *spec : partitioner.assign(parameter.numel()),
                    comm);
    }
    modules.push_back(module);
  }
  if (!modules.empty()) {
    sharding->unsharder = Unsharder::create(modules, *comm, reducer);
    finish_on(snapshot.device());
    sharding->follow_weights();
  }
  return reducer;
}

void shard_weights(const Model& part, const std::string& path,
                   const std::shared_ptr<Communicator>& comm) {
  const ParameterSnapshot snapshot(part);
  comm->run(kModelComparison, [&](const CallScope& scope) {
    require_equal(scope, describe_parameters(snapshot), "Build the same model on every rank.");
    broadcast_tensors(scope, snapshot.parameters(), 0);
  });
  Partitioner partitioner(comm->info().size(), Partitioner::Cut::Slices);
  for (std::size_t index = 0; index < snapshot.parameters().size(); ++index) {
    if (const at::Tensor& parameter = snapshot.parameters()[index];
        ShardedParam::of(parameter) == nullptr) {
      split_weights(parameter, text(path, path.empty() ? "" : ".", snapshot.name(index)),
                    partitioner.assign(parameter.numel()), comm);
    }
  }
  finish_on(snapshot.device());
}

}  // namespace isograd

#include "sharding/torch_optimizer.h"

#include <c10/util/Type.h>
#include <isograd/error.h>
#include <torch/optim.h>

#include <sstream>

#include "base/text.h"
#include "compat/tensor.h"
#include "sharding/fields.h"
#include "sharding/known_optimizers.h"

namespace isograd {
namespace {

namespace archives = torch::serialize;

/// Passes through LibTorch's archives, which are the only way into a type that is not known here.
template <typename Write, typename Read>
void through_archive(Write write, Read read) {
  std::stringstream bytes;
  archives::OutputArchive output;
  write(output);
  output.save_to(bytes);
  archives::InputArchive input;
  input.load_from(bytes);
  read(input);
}

struct FieldsState final : optim::OptimizerCloneableParamState<FieldsState> {
  using OptimizerParamState::serialize;
  void serialize(archives::OutputArchive& archive) const override {
    for (const auto& [name, value] : fields) {
      archive.write(name, value);
    }
  }

  Fields fields;
};

std::string class_of(const optim::Optimizer& optimizer) {
  const std::string name = c10::demangle(typeid(optimizer).name());
  const std::size_t colon = name.rfind(':', name.find('<'));
  return colon == std::string::npos ? name : name.substr(colon + 1);
}

template <typename Interface>
class OptimizerView : public Interface {
 public:
  enum class Repeats : std::uint8_t { Kept, Dropped };

  OptimizerView(optim::Optimizer& optimizer, Repeats repeats)
      : optimizer_(optimizer), repeats_(repeats) {}

  [[nodiscard]] std::string kind() const override { return class_of(optimizer_); }

  [[nodiscard]] std::vector<Optimizer::ParamGroup> groups() const override {
    std::vector<Optimizer::ParamGroup> groups;
    for (const optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      groups.push_back({repeats_ == Repeats::Kept ? group.params() : distinct(group.params()),
                        settings_of(group.options())});
    }
    return groups;
  }

  void set_settings(std::size_t group, const Fields& settings) override {
    optim::OptimizerOptions& options = optimizer_.param_groups().at(group).options();
    const bool known = if_known(options, [&]<typename Algorithm>(Algorithm algorithm) {
      for (const char* name : {"maximize", "decoupled_weight_decay"}) {
        const bool implied =
            name[0] == 'd' && std::is_same_v<typename Algorithm::Type, optim::AdamW>;
        if (!implied && settings.contains(name) && number_of(settings.at(name), name) != 0) {
          throw UsageError(text("LibTorch's ", algorithm.kind, " has no option ", name, "."));
        }
      }
      assign(static_cast<typename Algorithm::Options&>(options), settings);
    });
    if (!known && settings.contains("lr")) {
      options.set_lr(number_of(settings.at("lr"), "lr"));
    }
  }

  [[nodiscard]] std::vector<Fields> states() const override {
    std::vector<Fields> states;
    for (const at::Tensor& parameter : parameters()) {
      const auto found = optimizer_.state().find(state_key_of(parameter));
      states.push_back(found == optimizer_.state().end() ? Fields() : state_of(*found->second));
    }
    return states;
  }

  void set_states(std::vector<Fields> states) override {
    const std::vector<at::Tensor> all = parameters();
    for (Fields& fields : states) {
      fields.erase(kMasterWeights);
    }
    auto old = std::exchange(optimizer_.state(), {});
    try {
      bool done = false;
      if_known(optimizer_.defaults(), [&]<typename Algorithm>(Algorithm /*unused*/) {
        done = typeid(optimizer_) == typeid(typename Algorithm::Type);
        if (done) {
          set_known<Algorithm>(all, states);
        }
      });
      if (!done) {
        set_unknown(all, states);
      }
    } catch (...) {
      optimizer_.state() = std::move(old);
      throw;
    }
  }

 protected:
  [[nodiscard]] optim::Optimizer& optimizer() const { return optimizer_; }

 private:
  [[nodiscard]] std::vector<at::Tensor> parameters() const {
    std::vector<at::Tensor> all;
    for (const optim::OptimizerParamGroup& group : optimizer_.param_groups()) {
      std::ranges::move(distinct(group.params()), std::back_inserter(all));
    }
    return all;
  }

  static Fields settings_of(const optim::OptimizerOptions& options) {
    Fields settings;
    if (!if_known(options, [&]<typename Algorithm>(Algorithm /*unused*/) {
          settings = fields_of(static_cast<const typename Algorithm::Options&>(options));
        })) {
      try {
        settings["lr"] = options.get_lr();
      } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): it has no learning rate.
      }
    }
    return settings;
  }

  [[nodiscard]] Fields state_of(const optim::OptimizerParamState& state) const {
    std::optional<Fields> fields;
    if_known(optimizer_.defaults(), [&]<typename Algorithm>(Algorithm /*unused*/) {
      if (typeid(optimizer_) == typeid(typename Algorithm::Type)) {
        fields = fields_of(static_cast<const typename Algorithm::State&>(state));
      }
    });
    if (!fields) {
      through_archive([&](archives::OutputArchive& output) { state.serialize(output); },
                      [&](archives::InputArchive& input) {
                        fields.emplace();
                        for (const std::string& name : input.keys()) {
                          input.read(name, (*fields)[name]);
                        }
                      });
    }
    return *std::move(fields);
  }

  template <typename Algorithm>
  void set_known(const std::vector<at::Tensor>& all, const std::vector<Fields>& states) {
    if constexpr (std::is_same_v<typename Algorithm::Type, optim::Adagrad>) {
      // It makes its state at construction, and never later.
      const auto& defaults = static_cast<const optim::AdagradOptions&>(optimizer_.defaults());
      optimizer_.state() = std::move(optim::Adagrad(optimizer_.param_groups(), defaults).state());
    }
    for (std::size_t index = 0; index < all.size(); ++index) {
      if (!states[index].empty()) {
        auto state = std::make_unique<typename Algorithm::State>();
        assign(*state, states[index], all[index]);
        optimizer_.state()[state_key_of(all[index])] = std::move(state);
      }
    }
  }

  void set_unknown(const std::vector<at::Tensor>& all, const std::vector<Fields>& states) {
    for (std::size_t index = 0; index < all.size(); ++index) {
      if (!states[index].empty()) {
        auto state = std::make_unique<FieldsState>();
        for (const auto& [name, value] : states[index]) {
          state->fields[name] = value.isTensor() ? value.toTensor().to(all[index].device()) : value;
        }
        optimizer_.state()[state_key_of(all[index])] = std::move(state);
      }
    }
    if (optimizer_.state().empty()) {
      return;
    }
    through_archive(
        [&](archives::OutputArchive& output) {
          optim::serialize<FieldsState, optim::OptimizerOptions>(output, optimizer_);
          optimizer_.state().clear();
        },
        [&](archives::InputArchive& input) { optimizer_.load(input); });
  }

  optim::Optimizer& optimizer_;
  const Repeats repeats_;
};

class TorchLocalOptimizer final : public OptimizerView<LocalOptimizer> {
 public:
  TorchLocalOptimizer(std::unique_ptr<optim::Optimizer> inner, const optim::Optimizer& outer)
      : OptimizerView(*inner, Repeats::Dropped), inner_(std::move(inner)), outer_(outer) {}

  void add_group(std::vector<at::Tensor> parameters) override {
    const std::size_t group = inner_->param_groups().size();
    inner_->add_param_group({std::move(parameters), options_of(group)});
    set_states(states());
  }

  void step() override {
    // Settings reach only the options of known types.
    for (std::size_t group = 0; group < inner_->param_groups().size(); ++group) {
      if (!if_known(inner_->param_groups()[group].options(), [](auto) {})) {
        inner_->param_groups()[group].set_options(options_of(group));
      }
    }
    inner_->step();
  }

 private:
  [[nodiscard]] std::unique_ptr<optim::OptimizerOptions> options_of(std::size_t group) const {
    return outer_.param_groups().at(group).options().clone();
  }

  const std::unique_ptr<optim::Optimizer> inner_;
  const optim::Optimizer& outer_;
};

}  // namespace

std::shared_ptr<Optimizer> view_of(optim::Optimizer& optimizer) {
  if (const auto* sharded = dynamic_cast<const ShardedOptimizer*>(&optimizer)) {
    const std::shared_ptr<ShardedOptimizerImpl>& impl = ShardingInternals::impl(*sharded);
    impl->follow_groups();
    return impl;
  }
  return std::make_shared<OptimizerView<Optimizer>>(optimizer,
                                                    OptimizerView<Optimizer>::Repeats::Dropped);
}

std::unique_ptr<Optimizer> outer_view_of(optim::Optimizer& optimizer) {
  return std::make_unique<OptimizerView<Optimizer>>(optimizer,
                                                    OptimizerView<Optimizer>::Repeats::Kept);
}

LocalOptimizerFactory factory_of(const optim::Optimizer& outer,
                                 const ShardedOptimizer::Factory& factory) {
  const auto rules_from = [&outer](const ShardedOptimizer::Factory& make) {
    return [&outer, make](const std::vector<std::vector<at::Tensor>>& slices) {
      std::vector<optim::OptimizerParamGroup> groups;
      groups.reserve(slices.size());
      for (const std::vector<at::Tensor>& group : slices) {
        groups.emplace_back(group, outer.param_groups().at(groups.size()).options().clone());
      }
      return std::make_unique<TorchLocalOptimizer>(make(groups), outer);
    };
  };
  if (typeid(outer.defaults()) == typeid(optim::LBFGSOptions)) {
    refuse_whole_model_optimizer("LBFGS");
  }
  if (factory) {
    const std::unique_ptr<optim::Optimizer> empty =
        factory({{std::vector<at::Tensor>(), outer.defaults().clone()}});
    if (!empty) {
      throw UsageError("The ShardedOptimizer's factory returned no optimizer.");
    }
    return {class_of(*empty), rules_from(factory)};
  }
  LocalOptimizerFactory local_factory;
  if (!if_known(outer.defaults(), [&]<typename Algorithm>(Algorithm algorithm) {
        const auto defaults = static_cast<const typename Algorithm::Options&>(outer.defaults());
        const auto make = [defaults](const std::vector<optim::OptimizerParamGroup>& groups) {
          return std::make_unique<typename Algorithm::Type>(groups, defaults);
        };
        make({});  // It checks the options.
        local_factory = standard_factory(algorithm.kind, rules_from(make));
      })) {
    throw UsageError(
        "ShardedOptimizer does not know which optimizer takes these options. Give it a factory.");
  }
  return local_factory;
}

}  // namespace isograd

#include "sharding/fused_optimizer.h"

#include <ATen/ops/_fused_adam.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/_fused_sgd.h>
#include <ATen/ops/full.h>
#include <ATen/ops/view_as_real.h>
#include <isograd/error.h>

#include <array>
#include <map>
#include <tuple>

#include "base/text.h"
#include "compat/tensor.h"
#include "device/huge_pages.h"
#include "device/tensors.h"
#include "sharding/fields.h"

namespace isograd {
namespace {

constexpr std::size_t kMostBuffers = 3;

struct FusedState {
  at::Tensor parameter;
  /// For SGD, 1 once it has momentum.
  std::int64_t steps = 0;
  std::array<at::Tensor, kMostBuffers> buffers;
};

/// The arguments of one kernel.
struct KernelArguments {
  std::vector<at::Tensor> parameters;
  std::vector<at::Tensor> gradients;
  std::array<std::vector<at::Tensor>, kMostBuffers> buffers;
};

at::Tensor as_real(const at::Tensor& tensor) {
  return tensor.is_complex() ? at::view_as_real(alias_of(tensor)) : tensor;
}

bool flag(const Fields& settings, const char* name) {
  return settings.contains(name) && number_of(settings.at(name), name) != 0;
}

double number(const Fields& settings, const char* name) {
  return number_of(settings.contains(name) ? settings.at(name) : c10::IValue(), name);
}

class FusedOptimizer final : public LocalOptimizer {
 public:
  explicit FusedOptimizer(std::string kind) : kind_(std::move(kind)), is_sgd_(kind_ == "SGD") {}

  [[nodiscard]] std::string kind() const override { return kind_; }

  void add_group(std::vector<at::Tensor> parameters) override {
    std::vector<FusedState>& states = states_.emplace_back();
    for (const at::Tensor& parameter : parameters) {
      places_[id_of(parameter)] = {groups_.size(), states.size()};
      states.push_back({parameter});
    }
    groups_.push_back({std::move(parameters)});
  }

  [[nodiscard]] std::vector<ParamGroup> groups() const override { return groups_; }

  void set_settings(std::size_t group, const Fields& settings) override {
    for (const auto& [name, value] : settings) {
      groups_[group].settings[name] = value;
    }
  }

  [[nodiscard]] std::vector<Fields> states() const override {
    std::vector<Fields> all;
    for (const std::vector<FusedState>& states : states_) {
      for (const FusedState& state : states) {
        Fields& fields = all.emplace_back();
        for (std::size_t index = 0; index < kMostBuffers; ++index) {
          if (state.buffers.at(index).defined()) {
            fields[buffer_name(index)] = state.buffers.at(index);
          }
        }
        if (!is_sgd_ && !fields.empty()) {
          fields["step"] = step_field(state.steps);
        }
      }
    }
    return all;
  }

  void set_states(std::vector<Fields> all) override {
    std::vector<std::vector<FusedState>> restored = states_;
    auto fields = all.begin();
    for (std::vector<FusedState>& states : restored) {
      for (FusedState& state : states) {
        state = restore(state.parameter, *fields++);
      }
    }
    states_ = std::move(restored);
  }

  void step() override {
    for (std::size_t group = 0; group < groups_.size(); ++group) {
      const Fields& settings = groups_[group].settings;
      const std::size_t buffers = buffer_count(settings);
      std::map<std::tuple<std::int64_t, at::ScalarType, c10::DeviceType>, KernelArguments> batches;
      for (FusedState& state : states_[group]) {
        const at::Tensor& parameter = state.parameter;
        if (parameter.grad().defined() && parameter.numel() > 0) {
          add_to_batch(state, buffers,
                       batches[{state.steps, parameter.scalar_type(), parameter.device().type()}]);
        }
      }
      for (const auto& [key, batch] : batches) {
        kernel_for(batch, settings, std::get<0>(key))(batch);
      }
    }
  }

  ChunkedUpdate defer(const at::Tensor& parameter) override {
    if (parameter.is_complex()) {
      return nullptr;
    }
    const auto [group, index] = places_.at(id_of(parameter));
    const Fields& settings = groups_[group].settings;
    FusedState& state = states_[group][index];
    const std::int64_t steps_before = state.steps;
    KernelArguments whole;
    add_to_batch(state, buffer_count(settings), whole);
    parameter.mutable_grad().reset();
    return [whole, kernel = kernel_for(whole, settings, steps_before)](std::int64_t begin,
                                                                       std::int64_t end) {
      const auto cut = [&](const std::vector<at::Tensor>& list) {
        return c10::fmap(list,
                         [&](const auto& each) { return flat_view(each, begin, {end - begin}); });
      };
      kernel({cut(whole.parameters),
              cut(whole.gradients),
              {cut(whole.buffers[0]), cut(whole.buffers[1]), cut(whole.buffers[2])}});
    };
  }

 private:
  using Kernel = std::function<void(const KernelArguments&)>;

  [[nodiscard]] std::size_t buffer_count(const Fields& settings) const {
    return is_sgd_ ? (number(settings, "momentum") != 0 ? 1 : 0)
                   : (flag(settings, "amsgrad") ? 3 : 2);
  }

  /// Counts a step of the state's parameter, and adds it to `batch`.
  void add_to_batch(FusedState& state, std::size_t buffers, KernelArguments& batch) const {
    const at::Tensor& parameter = state.parameter;
    state.steps = is_sgd_ ? std::max<std::int64_t>(state.steps, buffers) : state.steps + 1;
    batch.parameters.push_back(as_real(parameter));
    batch.gradients.push_back(as_real(parameter.grad()));
    for (std::size_t index = 0; index < buffers; ++index) {
      at::Tensor& buffer = state.buffers.at(index);
      // The kernels trust their arguments, and the model may have been converted since.
      buffer = buffer.defined() ? fitted(buffer, parameter)
                                : empty_huge_pages(parameter.sizes(), parameter.options()).zero_();
      batch.buffers.at(index).push_back(as_real(buffer));
    }
  }

  [[nodiscard]] const char* buffer_name(std::size_t index) const {
    static constexpr std::array kAdam{"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};
    return is_sgd_ ? (index == 0 ? "momentum_buffer" : "") : kAdam.at(index);
  }

  [[nodiscard]] FusedState restore(const at::Tensor& parameter, const Fields& fields) const {
    FusedState state{parameter};
    for (std::size_t index = 0; index < kMostBuffers; ++index) {
      const auto found = fields.find(buffer_name(index));
      if (found != fields.end() && !found->second.isNone()) {
        state.buffers.at(index) = buffer_of(found->second, found->first, parameter);
      } else if (!is_sgd_ && !fields.empty() && index < 2) {
        throw UsageError(text("The state has no ", buffer_name(index), ", which ", kind_,
                              " needs. Is it from another optimizer?"));
      }
    }
    if (state.buffers[0].defined()) {
      state.steps = is_sgd_ ? 1 : static_cast<std::int64_t>(number(fields, "step"));
    }
    return state;
  }

  /// For batches with as many tensors as `batch`, on its device.
  [[nodiscard]] Kernel kernel_for(const KernelArguments& batch, const Fields& settings,
                                  std::int64_t steps_before) const {
    const double rate = number(settings, "lr");
    const double decay = number(settings, "weight_decay");
    const bool maximize = flag(settings, "maximize");
    if (is_sgd_) {
      return [=, momentum = number(settings, "momentum"), dampening = number(settings, "dampening"),
              nesterov = flag(settings, "nesterov")](const KernelArguments& each) {
        at::_fused_sgd_(each.parameters, each.gradients, each.buffers[0], decay, momentum, rate,
                        dampening, nesterov, maximize,
                        /*is_first_step=*/steps_before == 0 && !each.buffers[0].empty());
      };
    }
    std::vector<at::Tensor> steps(
        batch.parameters.size(),
        at::full({}, steps_before + 1, at::device(batch.parameters[0].device()).dtype(at::kFloat)));
    return [=, steps = std::move(steps), betas = pair_of(settings.at("betas"), "betas"),
            epsilon = number(settings, "eps"), amsgrad = flag(settings, "amsgrad"),
            decouples = kind_ == "AdamW" ||
                        flag(settings, "decoupled_weight_decay")](const KernelArguments& each) {
      const auto run = [&](auto kernel) {
        kernel(each.parameters, each.gradients, each.buffers[0], each.buffers[1], each.buffers[2],
               steps, rate, std::get<0>(betas), std::get<1>(betas), decay, epsilon, amsgrad,
               maximize);
      };
      if (decouples) {
        run([](const auto&... arguments) { at::_fused_adamw_(arguments...); });
      } else {
        run([](const auto&... arguments) { at::_fused_adam_(arguments...); });
      }
    };
  }

  const std::string kind_;
  const bool is_sgd_;
  std::vector<ParamGroup> groups_;
  std::vector<std::vector<FusedState>> states_;
  /// Each parameter's group, and its index in that.
  std::map<TensorId, std::pair<std::size_t, std::size_t>> places_;
};

}  // namespace

std::unique_ptr<LocalOptimizer> make_fused_optimizer(
    const std::string& kind, const std::vector<std::vector<at::Tensor>>& groups) {
  auto local = std::make_unique<FusedOptimizer>(kind);
  for (const std::vector<at::Tensor>& parameters : groups) {
    local->add_group(parameters);
  }
  return local;
}

}  // namespace isograd

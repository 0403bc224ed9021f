#include "sharding/local_optimizer.h"

#include <ATen/Context.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/randn.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <isograd/error.h>

#include <algorithm>
#include <set>

#include "base/text.h"
#include "compat/generator.h"
#include "sharding/fused_optimizer.h"

namespace isograd {
namespace {

/// Some optimizers adapt a shared step size only after a few steps.
constexpr int kTrialSteps = 8;

/// Each group's first tensor, after steps in which the gradients of the second ones are scaled by
/// `factor`.
at::Tensor try_out(const LocalOptimizerFactory& local_factory,
                   const std::vector<Optimizer::ParamGroup>& outer, double factor) {
  // The optimizer may draw random numbers: the same in each trial, and none of the program's.
  at::Generator shared = at::globalContext().defaultGenerator(c10::kCPU);
  const auto restore =
      c10::make_scope_exit([&, state = shared.get_state()] { shared.set_state(state); });
  const at::Generator own = make_cpu_generator(0);
  const auto noise = [&] { return at::randn({4, 4}, own, at::kFloat); };
  std::vector<std::vector<at::Tensor>> groups(std::max<std::size_t>(outer.size(), 1));
  std::vector<at::Tensor> firsts;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    groups[group].push_back(firsts.emplace_back(noise().requires_grad_()));
    if (group == 0 || outer[group].parameters.size() > 1) {
      groups[group].push_back(noise().requires_grad_());
    }
  }
  const std::unique_ptr<LocalOptimizer> local = local_factory.make(groups);
  // A schedule may start from zero.
  const std::vector<Optimizer::ParamGroup> made = local->groups();
  for (std::size_t group = 0; group < made.size(); ++group) {
    const Fields& settings = made[group].settings;
    if (settings.contains("lr") && settings.at("lr").isDouble() &&
        settings.at("lr").toDouble() == 0) {
      local->set_settings(group, {{"lr", 1e-3}});
    }
  }
  const c10::NoGradGuard no_grad;
  for (int step = 0; step < kTrialSteps; ++step) {
    for (const std::vector<at::Tensor>& tensors : groups) {
      tensors[0].mutable_grad() = tensors[0] + noise();
      if (tensors.size() > 1) {
        tensors[1].mutable_grad() = (tensors[1] + noise()) * (step % 2 == 0 ? factor : 1);
      }
    }
    local->step();
  }
  return at::stack(firsts);
}

}  // namespace

bool has_fused_kernels(const std::string& kind) {
  return kind == "SGD" || kind == "Adam" || kind == "AdamW";
}

LocalOptimizerFactory standard_factory(std::string kind,
                                       decltype(LocalOptimizerFactory::make) make) {
  static const std::set<std::string> elementwise{"ASGD",  "Adadelta", "Adagrad", "Adamax",
                                                 "NAdam", "RAdam",    "RMSprop", "Rprop"};
  if (kind == "LBFGS") {
    refuse_whole_model_optimizer(kind);
  }
  if (has_fused_kernels(kind)) {
    return {kind, [kind](const auto& groups) { return make_fused_optimizer(kind, groups); }, true};
  }
  const bool known = elementwise.contains(kind);
  return {std::move(kind), std::move(make), known};
}

LocalOptimizerFactory refuse_coupling(LocalOptimizerFactory local_factory, const Optimizer& outer) {
  if (local_factory.elementwise) {
    return local_factory;
  }
  const std::vector<Optimizer::ParamGroup> groups = outer.groups();
  bool coupled = false;
  try {
    const at::Tensor first = try_out(local_factory, groups, 1);
    coupled = first.equal(try_out(local_factory, groups, 1)) &&
              !first.equal(try_out(local_factory, groups, 1000));
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it wants other tensors.
  }
  if (coupled) {
    refuse_whole_model_optimizer(local_factory.kind);
  }
  return local_factory;
}

void refuse_whole_model_optimizer(const std::string& kind) {
  throw UsageError(text(kind,
                        " needs all parameters at once, so it cannot be sharded. Use it as it is, "
                        "with plain data parallel, or turn off what couples them, such as its own "
                        "clipping, and call clip_grad_norm."));
}

}  // namespace isograd

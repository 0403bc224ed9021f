#include <c10/core/GradMode.h>
#include <isograd/error.h>
#include <isograd/sharded_parameters.h>
#include <torch/nn/module.h>

#include "data_parallel/modules.h"
#include "sharding/sharded_model.h"
#include "sharding/unshard_scope.h"

namespace isograd {
namespace {

std::unique_ptr<Model> borrowed(const torch::nn::Module& module) {
  return model_of(std::shared_ptr<const torch::nn::Module>(std::shared_ptr<void>(), &module));
}

std::vector<UnshardScope::Target> targets_of(const torch::nn::Module& module) {
  return UnshardScope::targets_of(borrowed(module)->tensors().parameters, &module);
}

}  // namespace

void shard_parameters(const torch::nn::Module& module, const Group& group) {
  shard_weights(*borrowed(module), "", Internals::comm(group));
}

void detail::run_gathered(const torch::nn::Module& module, const std::function<Outputs()>& action) {
  const std::vector<UnshardScope::Target> targets = targets_of(module);
  try {
    UnshardScope scope(targets, UnitSource::Purpose::Call);
    std::vector<at::Tensor> outputs;
    for (at::Tensor* output : action()) {
      outputs.push_back(*output = UnshardScope::copy_if_sharded(*output));
    }
    scope.end(outputs);
  } catch (const StepAbortedError&) {
    throw;
  } catch (...) {
    if (!targets.empty() && c10::GradMode::is_enabled()) {
      targets.front().first->abort_forward();
    }
    throw;
  }
}

void detail::edit_gathered(const torch::nn::Module& module, const std::function<void()>& action) {
  UnshardScope scope(targets_of(module), UnitSource::Purpose::Edit);
  try {
    action();
  } catch (...) {
    scope.end_edit();  // The other ranks wait for this one there.
    throw;
  }
  scope.end_edit();
}

}  // namespace isograd

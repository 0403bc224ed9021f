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

}  // namespace

void shard_parameters(const torch::nn::Module& module, const Group& group) {
  shard_weights(*borrowed(module), "", Internals::comm(group));
}

void detail::run_gathered(const torch::nn::Module& module, const std::function<Outputs()>& action) {
  UnshardScope gathering(UnshardScope::targets_of(borrowed(module)->tensors().parameters, &module));
  std::vector<at::Tensor> outputs;
  for (at::Tensor* output : action()) {
    outputs.push_back(*output = UnshardScope::copy_if_sharded(*output));
  }
  using Changes = ShardedParam::Changes;
  gathering.end(outputs, outputs.empty() ? Changes::Expected : Changes::IfAutogradSawAny);
}

}  // namespace isograd

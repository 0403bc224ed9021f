#include <c10/core/GradMode.h>
#include <isograd/error.h>
#include <isograd/sharded_optimizer.h>

#include "comm/communicator.h"
#include "sharding/torch_optimizer.h"

namespace isograd {
namespace {

constexpr const char* kNoArchive =
    "No rank has all of a ShardedOptimizer's state, so it has no archive. Use isograd::save and "
    "isograd::load.";

}  // namespace

ShardedOptimizer::ShardedOptimizer(std::vector<at::Tensor> parameters,
                                   const torch::optim::OptimizerOptions& options,
                                   const Group& group, const Factory& factory)
    : ShardedOptimizer({torch::optim::OptimizerParamGroup(std::move(parameters))}, options, group,
                       factory) {}

ShardedOptimizer::ShardedOptimizer(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                                   const torch::optim::OptimizerOptions& defaults,
                                   const Group& group, const Factory& factory)
    : torch::optim::Optimizer(groups, defaults.clone()),
      impl_(std::make_shared<ShardedOptimizerImpl>(outer_view_of(*this), factory_of(*this, factory),
                                                   *Internals::comm(group))) {
  impl_->follow_groups();
}

ShardedOptimizer::~ShardedOptimizer() {
  impl_->detach_outer();
}

at::Tensor ShardedOptimizer::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_gradients(true);
    loss = closure();
  }
  impl_->step();
  return loss;
}

at::Tensor ShardedOptimizer::clip_grad_norm(double max_norm, double norm_type) {
  at::Tensor norm = impl_->gradient_norm(norm_type);
  impl_->clip(norm, max_norm);
  return norm;
}

void ShardedOptimizer::save(torch::serialize::OutputArchive& /*archive*/) const {
  throw UsageError(kNoArchive);
}

void ShardedOptimizer::load(torch::serialize::InputArchive& /*archive*/) {
  throw UsageError(kNoArchive);
}

}  // namespace isograd

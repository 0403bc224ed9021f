#pragma once

#include <isograd/sharded_optimizer.h>
#include <torch/optim/optimizer.h>

#include <memory>

#include "sharding/sharded_optimizer_impl.h"

namespace isograd {

/// `optimizer` must outlive the result. Collective for a `ShardedOptimizer` that has got new
/// parameters since its last collective call.
std::shared_ptr<Optimizer> view_of(torch::optim::Optimizer& optimizer);

/// A view of a `ShardedOptimizer` as the outer optimizer: its groups and settings, with no state.
std::unique_ptr<Optimizer> outer_view_of(torch::optim::Optimizer& optimizer);

/// For the groups of `outer`, which must outlive the result's optimizers. With no `factory`, the
/// type of its options must be one of LibTorch's.
LocalOptimizerFactory factory_of(const torch::optim::Optimizer& outer,
                                 const ShardedOptimizer::Factory& factory);

struct ShardingInternals {
  static const std::shared_ptr<ShardedOptimizerImpl>& impl(const ShardedOptimizer& optimizer) {
    return optimizer.impl_;
  }
};

}  // namespace isograd

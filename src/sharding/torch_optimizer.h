#pragma once

#include <torch/optim/optimizer.h>

#include <memory>

#include "sharding/optimizer.h"

namespace isograd {

/// `optimizer` must outlive the result. Collective for a `ShardedOptimizer` that has got new
/// parameters since its last collective call.
std::shared_ptr<Optimizer> view_of(torch::optim::Optimizer& optimizer);

}  // namespace isograd

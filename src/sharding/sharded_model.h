#pragma once

#include <memory>
#include <string>
#include <vector>

#include "gradients/reducer.h"
#include "sharding/sharded_optimizer_impl.h"
#include "sharding/unsharder.h"

namespace isograd {

/// A module whose parameters are to be sharded, with those of its descendants.
struct UnitSpec {
  const void* identity = nullptr;
  /// Where it is in the model, such as "blocks.3", or empty for the model itself. A module that is
  /// in several places has them all.
  std::vector<std::string> paths;
};

/// Collective over the optimizers' ranks. A connected reducer that sends the gradients of the
/// optimizers' parameters to their owners. A parameter's weights are sharded too if, wherever it is
/// in the model, the nearest listed module around it is the same one.
std::shared_ptr<Reducer> shard_model(std::unique_ptr<Model> model,
                                     std::vector<std::shared_ptr<ShardedOptimizerImpl>> optimizers,
                                     const std::vector<UnitSpec>& listed, ReducerOptions options);

/// Collective. Gives the parameters of a part of a model rank 0's values, and shards those that are
/// not sharded yet. Messages put `path` before their names.
void shard_weights(const Model& part, const std::string& path,
                   const std::shared_ptr<Communicator>& comm);

}  // namespace isograd

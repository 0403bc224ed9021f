#pragma once

#include <memory>
#include <string>
#include <vector>

#include "gradients/reducer.h"
#include "sharding/sharded_optimizer_impl.h"
#include "sharding/unsharder.h"

namespace isograd {

/// A unit: a module whose weights are sharded, with those of its descendants.
struct UnitSpec {
  const void* identity = nullptr;
  /// Where it is in the model, such as "blocks.3", or empty for the model itself. A module that is
  /// in several places has them all.
  std::vector<std::string> paths;
};

struct NamedUnit {
  Unsharder::UnitParameters module;
  std::vector<std::string> names;
};

/// What becomes of a parameter whose uses have different nearest units. One that moves out goes to
/// the nearest unit around all uses, as does one that is sharded already.
enum class SharedParameters : std::uint8_t { StayWhole, MoveOut };

/// Gives each parameter to the nearest unit around it, and leaves out the units that get none.
std::vector<NamedUnit> units_of(const Model& model, const std::vector<UnitSpec>& listed,
                                SharedParameters shared);

/// Collective over the optimizers' ranks. Sets a model up for level 2, or for level 3 if there are
/// units, and returns its connected reducer. A weight that two units share, such as a tied
/// embedding, stays whole. With a `param_dtype` it goes to the nearest unit that contains both.
std::shared_ptr<Reducer> shard_model(
    std::unique_ptr<Model> model,
    const std::vector<std::shared_ptr<ShardedOptimizerImpl>>& optimizers,
    const std::vector<UnitSpec>& listed, ReducerOptions options);

/// Throws the `UsageError` that `shard_model` would, and changes nothing. Collective if an
/// optimizer has new groups.
void check_shardable(const Model& model,
                     const std::vector<std::shared_ptr<ShardedOptimizerImpl>>& optimizers,
                     const std::vector<UnitSpec>& listed, const ReducerOptions& options);

/// Collective. Gives the parameters of a part of a model rank 0's values, and shards those that are
/// not sharded yet. Messages put `path` before their names.
void shard_weights(const Model& part, const std::string& path,
                   const std::shared_ptr<Communicator>& comm);

/// Local. Shards those of the `blank` parameters that `shard_model` would, and gives the others
/// memory for all of their elements. Their values are not kept: the caller then writes each one's
/// `local_weights`. So a blank parameter may be one element, expanded to its shape.
void shard_blank_weights(const Model& model, const std::vector<UnitSpec>& listed,
                         const std::vector<at::Tensor>& blank,
                         const std::shared_ptr<Communicator>& comm);

}  // namespace isograd

#pragma once

// A sharded optimizer's state, in the form that an unsharded optimizer has.

#include <optional>
#include <vector>

#include "sharding/sharded_optimizer_impl.h"

namespace isograd {

/// Collective. Copies on the CPU for `recipient`, or for all ranks if there is none. The other
/// ranks get nothing.
std::vector<Fields> gather_states(ShardedOptimizerImpl& impl, std::optional<int> recipient);
/// Local. Keeps copies of this rank's ranges.
void set_whole_states(ShardedOptimizerImpl& impl, std::vector<Fields> states);

}  // namespace isograd

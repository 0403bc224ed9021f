#pragma once

#include <vector>

#include "elastic/shard_store.h"
#include "elastic/units.h"

namespace isograd::elastic {

/// Local. Updates this rank's pieces of the `used` parameters from their gradients. `settings` are
/// those of the optimizer's groups. `units` is null below level 3.
void update_pieces(ShardStore& store, Units* units, const std::vector<bool>& used,
                   const std::vector<Fields>& settings);

}  // namespace isograd::elastic

#pragma once

// The collectives that bring the parts of a `ShardStore` to the ranks that must have them.

#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "elastic/shard_store.h"

namespace isograd::elastic {

/// Collective. Gives each rank the pieces of the store's layout, from whichever ranks have them.
/// Returns the name of a parameter, and changes nothing, if no rank has some part of it.
///
/// It may be cut short at any moment, and then repeated among other ranks: a rank drops a piece
/// only when all have their new ones.
std::optional<std::string> redistribute(Communicator& comm, ShardStore& store);

/// Collective. Copies the owners' gradients of the `used` parameters to all that update them too.
void spread_gradients(const CallScope& scope, ShardStore& store, const std::vector<bool>& used);

/// Collective, at levels 1 and 2. Gives all ranks the owners' weights of the `used` parameters.
void spread_weights(const CallScope& scope, ShardStore& store, const std::vector<bool>& used);

/// Local. On a device a call that was aborted ends like any other, with arbitrary results. This
/// waits for the device, and throws unless the results of all calls so far are good.
void await_results(const Job& job, c10::Device device);

}  // namespace isograd::elastic

#pragma once

// A rank's own state lies in its part, so that the manifest does not grow with it.

#include <ATen/core/ivalue.h>

#include <vector>

#include "checkpoint/files.h"
#include "checkpoint/part.h"

namespace isograd::checkpoint {

/// Throws a `UsageError` for what a checkpoint cannot hold.
/// `read_rank_states` sorts the states by their `place`.
WriteItems items_of_rank_state(const c10::IValue& state, int rank, int place);

/// As `isograd::load_rank_states`.
std::vector<c10::IValue> read_rank_states(const Path& path);

/// The state in one part, which is that of `rank`.
c10::IValue read_rank_state(const PartReader& part, int rank, const PartDigest& digest);

}  // namespace isograd::checkpoint

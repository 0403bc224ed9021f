#pragma once

#include "comm/shm/lockstep.h"

namespace isograd {

/// Chooses the algorithm by the size, the number of ranks, and where the tensors lie. All of them
/// give the same bits.
void shm_all_reduce(Lockstep& ranks, const CollectiveCall& call, ByteSpan data,
                    Reduction reduction);

}  // namespace isograd

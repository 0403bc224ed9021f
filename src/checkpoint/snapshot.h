#pragma once

#include "checkpoint/part.h"

namespace isograd::checkpoint {

/// Local. Copies `rank`'s range of each item to the CPU, and points the item at the copy. The
/// copies lie in one buffer, which the next call uses again if these items are gone by then.
void take_snapshot(WriteItems& items, int rank);

}  // namespace isograd::checkpoint

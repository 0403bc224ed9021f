#pragma once

#include <span>

#include "base/deadline.h"
#include "comm/completion.h"

namespace isograd {

/// How long a communicator or a watchdog that is closing waits for its pending calls.
inline constexpr Milliseconds kDrainLimit{30000};

/// Waits for the `pending` calls of a communicator that is closing, because other ranks count on
/// them. After `kDrainLimit` it fails the job, which ends them. Null entries are skipped.
void drain_calls(Job& job, std::span<const CompletionPtr> pending);

}  // namespace isograd

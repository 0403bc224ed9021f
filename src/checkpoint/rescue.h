#pragma once

// After a fatal error ranks cannot communicate, but each can still use what it has in full.

#include <ATen/core/ivalue.h>

#include "checkpoint/ranks.h"
#include "checkpoint/training_state.h"

namespace isograd::checkpoint {

/// Local. If the job of `training`'s ranks has failed, makes it the state of this rank alone, with
/// a warning. If the call needs other ranks, throws the job's error instead, and adds what is
/// missing.
void go_alone_if_job_failed(TrainingState& training, SaveOrLoad call,
                            const c10::IValue& rank_state = {});

}  // namespace isograd::checkpoint

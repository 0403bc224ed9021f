#pragma once

#include "batches.h"
#include "options.h"

namespace gpt {

/// Trains under an `ElasticTrainer`. One rank kills itself on the way, and the launcher replaces
/// it. Returns the exit status, which on rank 0 says whether the weights are those of one process.
int run_elastic(const Options& options, const Batches& batches);

}  // namespace gpt

#pragma once

// Runs an `ElasticProgram` in forked processes, and kills, stops, cuts off and adds them.

#include <cstdint>

#include "elastic/network.h"

namespace isograd::testing {

enum class JobEnd : std::uint8_t { SameBits, StatedError };

/// Runs the job that `seed` stands for, on one host or on `network`. The test fails unless the job
/// ends with the bits and losses of one process, or with an error that its faults justify.
JobEnd run_chaotic_job(unsigned seed, const Network* network);

}  // namespace isograd::testing

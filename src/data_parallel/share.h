#pragma once

#include <isograd/sampler.h>

#include <cstddef>
#include <cstdint>
#include <vector>

namespace isograd {

/// The indices that `rank` gets of a data set in one epoch.
std::vector<std::size_t> share_of(std::size_t dataset_size, int rank, int ranks,
                                  const DistributedSamplerOptions& options, std::uint64_t epoch);

}  // namespace isograd

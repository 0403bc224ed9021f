#pragma once

// The library's side of <isograd/mpi.h>. Not for direct use.

#include <isograd/group.h>
#include <isograd/init.h>

#include <functional>

namespace isograd::detail {

/// Collective. Fills `all` with every rank's `bytes` bytes at `own`, in rank order.
using AllGather = std::function<void(const void* own, void* all, int bytes)>;

/// As `init`, for ranks that find each other through `all_gather`.
Group init_over(const AllGather& all_gather, int rank, int size, const InitOptions& options);

}  // namespace isograd::detail

#pragma once

// What the simulated device can tell a test, and the hardships that a test can impose on it.

#include <ATen/core/Tensor.h>

#include <vector>

namespace isograd::testing::simulated {

/// A CPU tensor on the same memory, for a kernel. Like a real kernel, it does not keep it alive.
at::Tensor unowned(const at::Tensor& tensor);

/// How many kernels have copied within the device, one for each multi-tensor call.
int copy_kernels();
/// How many kernels of any kind have been launched, apart from collectives.
int kernels();

/// For each collective that this process has launched, its process group, numbered as they were
/// made.
std::vector<int> launches();
int process_groups();
/// How many transfers this process has launched from or to another device.
int transfers();
/// How many kernels of process groups can run at once. It starts as 2.
void set_resident_kernels(int count);

/// The memory that a caching allocator would have taken from the device, whether in use or not.
std::size_t reserved_bytes();
/// From now on each allocation first frees the cache, as when memory is short. That makes the host
/// wait for all streams.
void run_short_of_memory();
/// The next allocation of exactly that size fails.
void fail_allocation_of(std::size_t bytes);

/// While a graph is being captured, a query of an event spoils it, unless the querying thread has
/// been allowed to. Returns whether the last capture is unspoilt.
bool set_capturing(bool capturing);
void allow_queries_on_this_thread();
/// While this is on, queries of events throw.
void set_queries_failing(bool failing);

}  // namespace isograd::testing::simulated

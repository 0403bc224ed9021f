#pragma once

// What the simulated device can tell a test.

#include <ATen/core/Tensor.h>

#include <vector>

namespace isograd::testing::simulated {

/// A CPU tensor on the same memory, for a kernel. Like a real kernel, it does not keep it alive.
at::Tensor unowned(const at::Tensor& tensor);

/// How many kernels have copied within the device, one for each multi-tensor call.
int copy_kernels();

/// For each call that this process has launched, its process group, numbered as they were made.
std::vector<int> launches();

}  // namespace isograd::testing::simulated

#pragma once

// Describes a rank's copy of a model, for a comparison, and makes the copies' values equal.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "comm/broadcast.h"
#include "gradients/model.h"

namespace isograd {

/// What error messages call the collectives that compare models.
inline constexpr const char* kModelComparison = "the comparison of the models";

/// One line for each parameter, with its name, dtype, sizes and strides.
std::vector<std::string> describe_parameters(const ParameterSnapshot& snapshot);
/// One line for each buffer, with its name, dtype and sizes.
std::vector<std::string> describe_buffers(const Model& model);
/// One line for each parameter, with a checksum of its values.
std::vector<std::string> describe_values(const ParameterSnapshot& snapshot);

/// Collective. The buffers that can be broadcast, in one order on all ranks. A non-persistent
/// buffer whose sizes differ between ranks is left out. Any other difference fails the job with
/// `remedy`.
std::vector<at::Tensor> common_buffers(Communicator& comm, const Model& model, const char* remedy);

/// A hash of the values of a tensor on any device.
std::uint64_t checksum(const at::Tensor& tensor);
/// The sum of a flat tensor's bits, taken as integers, which is the same on any device. It is
/// weaker than `checksum`, but stays on the device, for which the host does not wait.
at::Tensor sum_of_bits(const at::Tensor& flat);
/// A 32-bit hash of the tensors' dtypes, kinds of device and sizes.
std::uint32_t fingerprint(std::span<const at::Tensor> tensors);

/// Collective. As `broadcast_coalesced`, for parameters or buffers.
inline void broadcast_tensors(const CallScope& scope, std::span<const at::Tensor> tensors,
                              int root) {
  broadcast_coalesced(scope, tensors, root, "The broadcast of a model's state");
}

}  // namespace isograd

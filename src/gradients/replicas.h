#pragma once

// Checks that the ranks' copies of a model agree, and makes their values equal.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "comm/channel.h"
#include "gradients/model.h"

namespace isograd {

/// One line each, with name, dtype, sizes and strides.
std::vector<std::string> describe_parameters(const Census& census);
std::vector<std::string> describe_buffers(const Model& model);
/// One line for each parameter, with a checksum of its values.
std::vector<std::string> describe_values(const Census& census);

/// Collective. Returns the `value` of `root`, which may be any bytes.
std::string broadcast_text(const Session& session, const std::string& value, int root);

/// Collective. Returns the `value` of the lowest rank whose value is not empty, if there is one.
std::string first_text(const Session& session, const std::string& value);

/// Collective. Runs `action`, and throws on all ranks if it throws on any. The others' error says
/// that the rank could not do `what`.
void all_or_none(Channel& channel, const char* what, c10::function_ref<void()> action);

/// Collective. Fails the job unless all ranks pass rank 0's lines, with an error that shows the
/// first line that differs and ends with `remedy`.
void require_equal(const Session& session, const std::vector<std::string>& lines,
                   const char* remedy, const char* subject = "The model");

/// Of the values of a tensor on any device.
std::uint64_t checksum(const at::Tensor& tensor);
/// A 32-bit hash of the tensors' dtypes, kinds of device and sizes.
std::uint32_t fingerprint(std::span<const at::Tensor> tensors);

/// Collective. Gives the dense, unsealed tensors the values that they have on `root`. Autograd does
/// not see the writes, so a graph that saved one of the tensors stays usable.
void broadcast_tensors(const Session& session, std::span<const at::Tensor> tensors, int root);

}  // namespace isograd

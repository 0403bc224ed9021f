#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <vector>

namespace isograd::dist_autograd {

/// Throws a `UsageError` unless this worker has the context.
void check_context(std::int64_t context_id);

/// Runs `step` with the context's gradients as the `.grad` of `parameters`. Those are undefined if
/// the context has not reached this worker. Only one such step runs at a time in a process.
void step_with_gradients(std::int64_t context_id, std::vector<at::Tensor> parameters,
                         c10::function_ref<void()> step);

}  // namespace isograd::dist_autograd

#pragma once

// Under tensor parallelism each rank updates a slice of a matrix, which is right only if the
// optimizer treats every element by itself.

#include <ATen/core/Tensor.h>

#include <functional>
#include <string>

#include "sharding/local_optimizer.h"

namespace isograd {

/// Makes an optimizer for one parameter, and returns its step.
using StepFactory = std::function<std::function<void()>(const at::Tensor& parameter)>;

/// Local. Throws a `UsageError` about the optimizer `kind` unless a trial shows that it updates a
/// corner of a matrix on `device` as it does a matrix that is only that corner.
void require_elementwise(const std::string& kind, const StepFactory& make, c10::Device device);
/// The same for the settings of one of a sharded optimizer's `groups`.
void require_elementwise(const LocalOptimizerFactory& local_factory, std::size_t groups,
                         std::size_t group, c10::Device device);

}  // namespace isograd

#pragma once

#include <torch/csrc/utils/pybind.h>

#include <memory>

#include "sharding/local_optimizer.h"

namespace isograd::python {

// These need the GIL, and their results do not.

/// For a `torch.optim.Optimizer`, plain or sharded.
std::shared_ptr<Optimizer> view_of(const py::object& optimizer);
/// For the groups of a sharded one, which this does not keep alive.
std::shared_ptr<Optimizer> outer_optimizer_of(const py::object& optimizer);
/// `inner` is a `LocalOptimizer` of _local_optimizer.py.
std::unique_ptr<LocalOptimizer> local_optimizer_of(const py::object& inner);

}  // namespace isograd::python

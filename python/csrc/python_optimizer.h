#pragma once

#include <torch/csrc/utils/pybind.h>

#include <memory>

#include "sharding/rule.h"

namespace isograd::python {

// These need the GIL, and their results do not.

/// For a `torch.optim.Optimizer`, plain or sharded.
std::shared_ptr<Optimizer> view_of(const py::object& optimizer);
/// For the groups of a sharded one, which this does not keep alive.
std::shared_ptr<Optimizer> front_of(const py::object& optimizer);
/// `inner` has the `optimizer`, and the methods `add_group(parameters)` and `step()`.
std::unique_ptr<Rule> rule_of(const py::object& inner);

}  // namespace isograd::python

#pragma once

#include <torch/csrc/utils/pybind.h>

#include <memory>

#include "sharding/optimizer.h"

namespace isograd::python {

/// For a `torch.optim.Optimizer`, plain or sharded. Needs the GIL; the result does not.
std::shared_ptr<Optimizer> view_of(const py::object& optimizer);

}  // namespace isograd::python

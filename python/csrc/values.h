#pragma once

#include <ATen/core/ivalue.h>
#include <torch/csrc/utils/pybind.h>

#include <string>

namespace isograd::python {

/// Takes None, bools, ints, floats, strings and tensors, and lists, tuples and mappings of those.
/// Anything else is a `UsageError` that gives its place, starting from `name`. Both need the GIL.
c10::IValue to_value(py::handle object, const std::string& name);
py::object to_python(const c10::IValue& value);

}  // namespace isograd::python

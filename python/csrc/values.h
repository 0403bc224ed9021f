#pragma once

#include <ATen/core/ivalue.h>
#include <torch/csrc/utils/pybind.h>

#include <string>

#include "sharding/optimizer.h"

namespace isograd::python {

/// Takes None, bools, ints, floats, strings and tensors, and lists, tuples and mappings of those.
/// Anything else is a `UsageError` that gives its place, starting from `name`. All need the GIL.
c10::IValue to_value(py::handle object, const std::string& name);
py::object to_python(const c10::IValue& value);

Fields to_fields(py::handle mapping, const std::string& name);
py::dict to_dict(const Fields& fields);

}  // namespace isograd::python

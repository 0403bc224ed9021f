#pragma once

#include <ATen/core/ivalue.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>
#include <string>

#include "sharding/optimizer.h"

namespace isograd::python {

/// Optional converters for further kinds of value, such as RPC's references.
using OtherToValue = std::optional<c10::IValue> (*)(py::handle object);
using CapsuleToPython = py::object (*)(const c10::IValue& value);

/// Converts None, bools, ints, floats, strings and tensors, and lists, tuples and mappings of
/// those. Anything else is a `UsageError` that says where it is, as in `name[2]['key']`. All
/// functions here need the GIL.
c10::IValue to_value(py::handle object, const std::string& name, OtherToValue other = nullptr);
py::object to_python(const c10::IValue& value, CapsuleToPython capsule = nullptr);

/// An `OtherToValue` for NumPy's arrays of bools and numbers. `to_python` makes arrays again.
std::optional<c10::IValue> from_numpy(py::handle object);

Fields to_fields(py::handle mapping, const std::string& name);
py::dict to_dict(const Fields& fields);

}  // namespace isograd::python

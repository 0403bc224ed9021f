#pragma once

// Python's objects as the values of remote calls. All need the GIL.

#include <isograd/detail/rpc_values.h>
#include <torch/csrc/utils/pybind.h>

namespace isograd::python {

/// What `_C.Reference` is.
struct ReferenceHandle {
  rpc::detail::ReferencePtr reference;
};

/// A function of `isograd.rpc._pickling`.
py::object pickling(const char* name);

/// Holds `object` itself, and pickles it whenever it travels.
c10::IValue hold(py::object object);
c10::IValue pickled(py::handle object);
/// For a C++ function's argument.
c10::IValue cpp_argument(py::handle object, const std::string& name);

py::object from_rpc(const c10::IValue& value);

}  // namespace isograd::python

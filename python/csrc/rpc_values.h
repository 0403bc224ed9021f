#pragma once

// Converts between Python's objects and the values of remote calls. Every function needs the GIL.

#include <isograd/detail/rpc_values.h>
#include <torch/csrc/utils/pybind.h>

namespace isograd::python {

/// The C++ side of `_C.Reference`.
struct ReferenceHandle {
  rpc::detail::ReferencePtr reference;
};

/// The function or class `name` of `isograd.rpc._pickling`.
py::object pickling(const char* name);

/// A value that refers to `object` itself, which is pickled each time that the value is sent.
c10::IValue hold(py::object object);
/// A value with `object` as it is now, pickled.
c10::IValue pickled(py::handle object);
/// An argument for a function of a C++ worker, which cannot read pickles. Errors call it `name`.
c10::IValue cpp_argument(py::handle object, const std::string& name);

py::object from_rpc(const c10::IValue& value);

}  // namespace isograd::python

#pragma once

#include <torch/csrc/utils/pybind.h>

#include <memory>

namespace isograd::python {

/// A reference to `object` that can be copied and dropped by a thread that does not hold the GIL.
inline std::shared_ptr<py::object> share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* owned) {
            const py::gil_scoped_acquire gil;
            delete owned;
          }};
}

}  // namespace isograd::python

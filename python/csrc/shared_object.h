#pragma once

#include <torch/csrc/utils/pybind.h>

#include <memory>

namespace isograd::python {

/// A reference that can be copied and dropped without the GIL.
inline std::shared_ptr<py::object> share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* owned) {
            const py::gil_scoped_acquire gil;
            delete owned;
          }};
}

}  // namespace isograd::python

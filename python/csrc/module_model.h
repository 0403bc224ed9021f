#pragma once

#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <set>
#include <string>

#include "gradients/model.h"

namespace isograd::python {

/// Whether a module that is in several places gives its tensors under each of its names.
enum class Repeats : std::uint8_t { Skipped, Listed };

/// A `torch.nn.Module` as a `Model`, without the tensors named in `ignored`. It refers to the
/// module weakly, because Python's collector cannot see a cycle that passes through C++. Its
/// functions take the GIL themselves.
std::unique_ptr<Model> model_of(py::handle module, std::set<std::string> ignored,
                                Repeats repeats = Repeats::Skipped);

/// The tensors in the attributes of `module` and its submodules, or in lists, tuples and dicts
/// there. A side loss is often left in such a place.
py::list tensors_left_on(py::handle module, const py::set& skipped_attributes);

}  // namespace isograd::python

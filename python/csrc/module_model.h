#pragma once

#include <torch/csrc/utils/pybind.h>

#include <memory>
#include <set>
#include <string>

#include "gradients/model.h"

namespace isograd::python {

/// A `torch.nn.Module` less the tensors named in `ignored`. It refers to the module weakly, because
/// Python could not collect a cycle through it. Its functions take the GIL themselves.
std::unique_ptr<Model> model_of(py::handle module, std::set<std::string> ignored);

}  // namespace isograd::python

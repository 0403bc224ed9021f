#include "bindings.h"

namespace isograd::python {

void bind_checkpoint(py::module_& /*module*/) {}

}  // namespace isograd::python

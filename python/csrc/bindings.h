#pragma once

#include <torch/csrc/utils/pybind.h>

namespace isograd::python {

/// Releases the GIL. Use it for every call that may block, because the threads that it waits for
/// may need the GIL.
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_backend(py::module_& module);
void bind_communicator(py::module_& module);
void bind_checkpoint(py::module_& module);
void bind_data_parallel(py::module_& module);
void bind_dist_autograd(py::module_& module);
void bind_elastic(py::module_& module);
void bind_error(py::module_& module);
void bind_long_runs(py::module_& module);
void bind_pipeline(py::module_& module);
void bind_rpc(py::module_& module);
void bind_sharded_optimizer(py::module_& module);
void bind_sharded_parameters(py::module_& module);
void bind_tensor_parallel(py::module_& module);
void bind_trace(py::module_& module);
void bind_verify(py::module_& module);

}  // namespace isograd::python

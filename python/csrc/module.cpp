#include "bindings.h"
#include "interpreter.h"

PYBIND11_MODULE(_C, module) {
  namespace python = isograd::python;

  // Registers the types that the bindings take and derive from.
  py::module_::import("torch.distributed");
  py::module_::import("atexit").attr("register")(
      py::cpp_function(python::prepare_exit, python::WithoutGil()));

  python::bind_error(module);
  python::bind_communicator(module);
  python::bind_backend(module);
  python::bind_sharded_optimizer(module);
  python::bind_sharded_parameters(module);
  python::bind_data_parallel(module);
  python::bind_pipeline(module);
  python::bind_checkpoint(module);
  python::bind_rpc(module);
  python::bind_dist_autograd(module);
  python::bind_trace(module);
  python::bind_verify(module);
}

#include "bindings.h"
#include "interpreter.h"
#include "job/program_threads.h"

namespace isograd::python {
namespace {

bool has_other_python_threads() {
  bool found = false;
  unless_exiting([&] {
    const py::gil_scoped_acquire gil;
    try {
      found = py::module_::import("isograd._threads").attr("has_other_threads")().cast<bool>();
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("isograd's search for other threads");
    }
  })();
  return found;
}

}  // namespace
}  // namespace isograd::python

PYBIND11_MODULE(_C, module) {
  namespace python = isograd::python;

  // Registers the types that the bindings take and derive from.
  py::module_::import("torch.distributed");
  module.def("prepare_exit", python::prepare_exit, python::WithoutGil());
  py::module_::import("atexit").attr("register")(module.attr("prepare_exit"));

  isograd::set_thread_check(python::has_other_python_threads);

  python::bind_error(module);
  python::bind_communicator(module);
  python::bind_backend(module);
  python::bind_sharded_optimizer(module);
  python::bind_sharded_parameters(module);
  python::bind_data_parallel(module);
  python::bind_tensor_parallel(module);
  python::bind_pipeline(module);
  python::bind_checkpoint(module);
  python::bind_elastic(module);
  python::bind_long_runs(module);
  python::bind_rpc(module);
  python::bind_dist_autograd(module);
  python::bind_trace(module);
  python::bind_verify(module);
}

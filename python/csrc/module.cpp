#include <algorithm>
#include <array>
#include <string>
#include <string_view>

#include "bindings.h"
#include "interpreter.h"
#include "job/program_threads.h"

namespace isograd::python {
namespace {

/// The modules whose threads never run the program's code.
constexpr std::array<std::string_view, 3> kLibraryThreads{
    "multiprocessing.queues", "torch.utils.data._utils.pin_memory", "tqdm._monitor"};

bool runs_the_program(py::handle thread, const py::module_& threading) {
  py::object code = py::getattr(thread, "_target", py::none());
  code = code.is_none() ? py::type::of(thread) : code;
  const py::object name = py::getattr(code, "__module__", py::none());
  const auto module = py::isinstance<py::str>(name) ? name.cast<std::string>() : "";
  const bool is_native = py::isinstance(thread, threading.attr("_DummyThread"));
  return !is_native && std::ranges::count(kLibraryThreads, module) == 0;
}

/// This runs in the middle of a collective call. It must run no Python code, such as
/// `threading.enumerate`, because that would also run the handlers of pending signals.
bool has_other_python_threads() {
  int threads = 0;
  unless_exiting([&] {
    const py::gil_scoped_acquire gil;
    try {
      const auto threading = py::module_::import("threading");
      for (const char* table : {"_active", "_limbo"}) {
        for (const py::handle thread : py::list(threading.attr(table).attr("values")())) {
          threads += runs_the_program(thread, threading) ? 1 : 0;
        }
      }
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("isograd's search for other threads");
    }
  })();
  return threads > 1;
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

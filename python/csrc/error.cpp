#include "error.h"

#include <isograd/error.h>
#include <isograd/rpc.h>
#include <torch/csrc/Exceptions.h>

#include <string>
#include <typeindex>
#include <unordered_map>

#include "bindings.h"
#include "interrupt.h"

namespace isograd::python {
namespace {

/// The Python class for each C++ error. They are never released, since an error can be raised at
/// any point during shutdown.
auto& python_classes() {
  static auto* const classes = new std::unordered_map<std::type_index, PyObject*>;
  return *classes;
}

template <typename CppError>
py::handle define(py::module_& module, const std::string& name, py::handle bases, const char* doc) {
  const char* home = std::is_same_v<CppError, rpc::RemoteError> ? "isograd.rpc." : "isograd.";
  PyObject* type = PyErr_NewExceptionWithDoc((home + name).c_str(), doc, bases.ptr(), nullptr);
  if (type == nullptr) {
    throw py::error_already_set();
  }
  python_classes()[typeid(CppError)] = type;
  module.add_object(name.c_str(), type);
  return type;
}

void set_python_error(const Error& error) {
  if (restore_interrupt()) {
    return;
  }
  const auto& classes = python_classes();
  PyErr_SetString(classes.at(classes.contains(typeid(error)) ? typeid(error) : typeid(Error)),
                  error.what());
}

}  // namespace

void raise_through_autograd() {
  try {
    throw;
  } catch (const Error& error) {
    const py::gil_scoped_acquire gil;
    set_python_error(error);
    python_error persisted;
    persisted.persist();
    throw std::move(persisted);
  }
}

void bind_error(py::module_& module) {
  heed_interrupts();
  const py::handle base =
      define<Error>(module, "Error", PyExc_RuntimeError, "The base of isograd's own errors.");
  define<UsageError>(
      module, "UsageError", py::make_tuple(base, py::handle(PyExc_ValueError)),
      "A bad argument, setting or address. Nothing was sent, and the job can go on.");
  define<MismatchError>(module, "MismatchError", base,
                        "Ranks disagree about a call or about the model. Fatal.");
  define<PeerError>(module, "PeerError", base, "A rank that was needed has died or left.");
  define<TimeoutError>(module, "TimeoutError", base, "A wait reached its deadline.");
  define<StepAbortedError>(
      module, "StepAbortedError", base,
      "A backward pass or a stage threw elsewhere. The step can be tried again.");
  define<rpc::RemoteError>(
      module, "RemoteError", base,
      "A function raised on another worker, with a type that is unknown here.");

  // Global, so that it also serves the calls that torch.distributed makes into the backend.
  py::register_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const Error& error) {
      set_python_error(error);
    }
  });
}

}  // namespace isograd::python

#include "interrupt.h"

#include <torch/csrc/utils/pybind.h>

#include <utility>

#include "base/interrupt.h"
#include "interpreter.h"

namespace isograd::python {
namespace {

// The main thread's id, and the exception that its SIGINT handler has raised. Only the main thread
// uses the latter.
unsigned long main_thread = 0;
py::error_already_set* raised = nullptr;

bool has_handler_raised() {
  if (PyThread_get_thread_ident() != main_thread || is_exiting()) {
    return false;
  }
  const py::gil_scoped_acquire gil;
  // Only SIGINT is handled during a wait. The handlers of other signals often make collective
  // calls, to save a checkpoint, so they run after the current call.
  if (PyOS_InterruptOccurred() == 0) {
    return false;
  }
  PyErr_SetInterrupt();
  if (PyErr_CheckSignals() == 0) {
    return false;
  }
  delete std::exchange(raised, new py::error_already_set);
  return true;
}

}  // namespace

void heed_interrupts() {
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  set_interrupt_check(has_handler_raised);
}

bool restore_interrupt() {
  if (PyThread_get_thread_ident() != main_thread || raised == nullptr) {
    return false;
  }
  const std::unique_ptr<py::error_already_set> error(std::exchange(raised, nullptr));
  error->restore();
  return true;
}

}  // namespace isograd::python

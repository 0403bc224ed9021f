#include "base/settings.h"
#include "bindings.h"
#include "trace/recorder.h"

namespace isograd::python {

void bind_trace(py::module_& module) {
  struct Enlistment {
    std::shared_ptr<void> held;
  };
  py::class_<Enlistment>(module, "TraceEnlistment").def(py::init([](int rank, int size) {
    return Enlistment{trace::Recorder::enlist(Settings::from_environment().trace, rank, size)};
  }));
}

}  // namespace isograd::python

#include "base/settings.h"
#include "bindings.h"
#include "trace/recorder.h"

namespace isograd::python {

void bind_trace(py::module_& module) {
  struct Recording {
    std::shared_ptr<void> held;
  };
  py::class_<Recording>(module, "TraceRecording").def(py::init([](int rank, int size) {
    return Recording{trace::Recorder::start(Settings::from_environment().trace, rank, size)};
  }));
}

}  // namespace isograd::python

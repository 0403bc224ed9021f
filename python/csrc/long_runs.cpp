#include <isograd/long_runs.h>

#include "bindings.h"
#include "comm/communicator.h"
#include "data_parallel/share.h"
#include "interpreter.h"
#include "trace/meter.h"
#include "values.h"

namespace isograd::python {
namespace {

py::dict metrics_of(const std::shared_ptr<Communicator>& comm) {
  StepMetrics metrics;
  without_gil([&] { metrics = step_metrics(Internals::group(comm)); });
  return py::dict(py::arg("steps") = metrics.steps, py::arg("step_seconds") = metrics.step_seconds,
                  py::arg("waiting_share") = metrics.waiting_share,
                  py::arg("slowest_rank") = metrics.slowest_rank,
                  py::arg("bytes_sent") = metrics.bytes_sent);
}

}  // namespace

void bind_long_runs(py::module_& module) {
  module.def(
      "should_stop",
      [](const std::shared_ptr<Communicator>& comm) { return should_stop(Internals::group(comm)); },
      WithoutGil());
  module.def("step_metrics", metrics_of);
  module.def("begin_step", trace::begin_step);
  module.def("steps_ended", trace::steps_ended);

  py::class_<EpochOrder>(module, "EpochOrder")
      .def(py::init([](std::size_t size, bool shuffle, std::uint64_t seed, std::uint64_t epoch,
                       std::size_t start) {
        return EpochOrder{size, {.shuffle = shuffle, .seed = seed}, epoch, start};
      }))
      .def_readonly("start", &EpochOrder::start)
      .def("share_of", &EpochOrder::share_of)
      .def("state_after", [](const EpochOrder& self, std::size_t consumed,
                             int ranks) { return to_python(self.state_after(consumed, ranks)); })
      .def("resumed", [](const EpochOrder& self, const py::object& state) {
        return self.resumed(to_value(state, "The sampler's state"));
      });
}

}  // namespace isograd::python

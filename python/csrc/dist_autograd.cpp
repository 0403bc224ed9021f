#include <isograd/dist_autograd.h>
#include <torch/csrc/Exceptions.h>

#include "bindings.h"
#include "dist_autograd/contexts.h"
#include "dist_autograd/optimizer.h"
#include "rpc/start.h"

namespace isograd::python {
namespace {

using dist_autograd::Context;

void backward(std::int64_t context, const std::vector<at::Tensor>& roots, bool retain_graph) {
  try {
    const py::gil_scoped_release released;
    dist_autograd::backward(context, roots, {retain_graph});
  } catch (python_error& error) {
    // Autograd has set Python's error already, unless the pass ran on another thread.
    error.restore();
    throw py::error_already_set();
  } catch (...) {
    // This worker's pass may have failed too, after the error that is thrown.
    PyErr_Clear();
    throw;
  }
}

py::dict get_gradients(std::int64_t context) {
  py::dict gradients;
  for (const auto& entry : dist_autograd::get_gradients(context)) {
    gradients[py::cast(entry.key())] = entry.value();
  }
  return gradients;
}

void step(std::int64_t context, std::vector<at::Tensor> parameters, const py::function& action) {
  const py::gil_scoped_release released;
  dist_autograd::step_with_gradients(context, std::move(parameters), [&] {
    const py::gil_scoped_acquire gil;
    action();
  });
}

}  // namespace

void bind_dist_autograd(py::module_& module) {
  struct ContextHandle {
    std::optional<Context> context;
  };
  py::class_<ContextHandle>(module, "Context")
      .def(py::init())
      .def("open", [](ContextHandle& self) { return self.context.emplace().id(); })
      .def("release", [](ContextHandle& self) { self.context.reset(); }, WithoutGil());
  module.def("dist_backward", backward);
  module.def("get_gradients", get_gradients);
  module.def("check_context", dist_autograd::check_context);
  module.def("step_with_gradients", step);
  module.def("count_contexts",
             [] { return dist_autograd::Contexts::of(*rpc::current_agent()).count(); });
}

}  // namespace isograd::python

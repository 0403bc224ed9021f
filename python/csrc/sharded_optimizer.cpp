#include "bindings.h"
#include "interpreter.h"
#include "python_optimizer.h"
#include "sharding/whole_states.h"
#include "shared_object.h"
#include "values.h"

namespace isograd::python {
namespace {

using EnginePtr = std::shared_ptr<Engine>;

EnginePtr make_engine(const py::object& front, const std::string& kind, bool standard,
                      const py::object& make_inner, Communicator& comm) {
  auto make = [make = share(make_inner)](const std::vector<std::vector<at::Tensor>>& groups) {
    const py::gil_scoped_acquire gil;
    return rule_of((*make)(groups));
  };
  const Method method = standard ? standard_method(kind, make) : Method{kind, make};
  const std::shared_ptr<Optimizer> view = front_of(front);
  const py::gil_scoped_release no_gil;
  return dropped_without_gil(std::make_shared<Engine>(view, method, comm));
}

py::list gather(Engine& engine, std::optional<int> recipient) {
  std::vector<Fields> states;
  without_gil([&] { states = gather_states(engine, recipient); });
  return py::cast(c10::fmap(states, to_dict));
}

void set_states(Engine& engine, const std::vector<py::dict>& states) {
  std::vector<Fields> fields =
      c10::fmap(states, [](const py::dict& state) { return to_fields(state, "state"); });
  without_gil([&] { set_whole_states(engine, std::move(fields)); });
}

}  // namespace

void bind_sharded_optimizer(py::module_& module) {
  module.def("refuse_whole_model_optimizer", refuse_whole_model_optimizer);
  py::class_<Engine, EnginePtr>(module, "Engine")
      .def(py::init(&make_engine))
      .def("follow_groups", &Engine::follow_groups, WithoutGil())
      .def(
          "step", [](Engine& self, double scale, bool overflow) { self.step({scale, overflow}); },
          WithoutGil())
      .def("gradient_norm", &Engine::gradient_norm, WithoutGil())
      .def("clip", &Engine::clip, WithoutGil())
      .def_property_readonly("revision", &Engine::revision)
      .def("owners",
           [](const Engine& self, const at::Tensor& parameter) {
             const Split split = self.split_of(parameter).value();
             return std::pair(split.first, split.first + split.owners());
           })
      .def("settings",
           [](const Engine& self) {
             return c10::fmap(self.groups(), [](const auto& g) { return to_dict(g.settings); });
           })
      .def("gather_states", gather)
      .def("set_states", set_states);
}

}  // namespace isograd::python

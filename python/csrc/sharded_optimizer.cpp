#include "bindings.h"
#include "comm/communicator.h"
#include "interpreter.h"
#include "python_optimizer.h"
#include "sharding/whole_states.h"
#include "shared_object.h"
#include "values.h"

namespace isograd::python {
namespace {

using ImplPtr = std::shared_ptr<ShardedOptimizerImpl>;

ImplPtr make_impl(const py::object& outer, const std::string& kind, bool standard,
                  const py::object& make_inner, Communicator& comm) {
  auto make = [make = share(make_inner)](const std::vector<std::vector<at::Tensor>>& groups) {
    const py::gil_scoped_acquire gil;
    return local_optimizer_of((*make)(groups));
  };
  const LocalOptimizerFactory local_factory =
      standard ? standard_factory(kind, make) : LocalOptimizerFactory{kind, make};
  const std::shared_ptr<Optimizer> view = outer_optimizer_of(outer);
  const py::gil_scoped_release no_gil;
  return dropped_without_gil(std::make_shared<ShardedOptimizerImpl>(view, local_factory, comm));
}

py::list gather(ShardedOptimizerImpl& impl, std::optional<int> recipient) {
  std::vector<Fields> states;
  without_gil([&] { states = gather_states(impl, recipient); });
  return py::cast(c10::fmap(states, to_dict));
}

void set_states(ShardedOptimizerImpl& impl, const std::vector<py::dict>& states) {
  std::vector<Fields> fields =
      c10::fmap(states, [](const py::dict& state) { return to_fields(state, "state"); });
  without_gil([&] { set_whole_states(impl, std::move(fields)); });
}

}  // namespace

void bind_sharded_optimizer(py::module_& module) {
  module.def("refuse_whole_model_optimizer", refuse_whole_model_optimizer);
  py::class_<ShardedOptimizerImpl, ImplPtr>(module, "ShardedOptimizerImpl")
      .def(py::init(&make_impl))
      .def("follow_groups", &ShardedOptimizerImpl::follow_groups, WithoutGil())
      .def(
          "step",
          [](ShardedOptimizerImpl& self, double scale, bool overflow) {
            self.step({scale, overflow});
          },
          WithoutGil())
      .def("gradient_norm", &ShardedOptimizerImpl::gradient_norm, WithoutGil())
      .def("clip", &ShardedOptimizerImpl::clip, WithoutGil())
      .def_property_readonly("revision", &ShardedOptimizerImpl::revision)
      .def("owners",
           [](const ShardedOptimizerImpl& self, const at::Tensor& parameter) {
             const ParamLayout layout = layout_of(parameter);
             TORCH_CHECK(layout.state_of(&self), "The optimizer does not have this parameter.");
             const ShardSpec& spec = layout.state_of(&self)->spec;
             return std::pair(spec.first, spec.first + spec.owners());
           })
      .def("settings",
           [](const ShardedOptimizerImpl& self) {
             return c10::fmap(self.groups(), [](const auto& g) { return to_dict(g.settings); });
           })
      .def("gather_states", gather)
      .def("set_states", set_states);
}

}  // namespace isograd::python

#include <algorithm>

#include "bindings.h"
#include "comm/agreement.h"
#include "comm/communicator.h"
#include "interpreter.h"
#include "python_optimizer.h"
#include "sharding/clipping.h"
#include "sharding/whole_states.h"
#include "shared_object.h"
#include "values.h"

namespace isograd::python {
namespace {

using ImplPtr = std::shared_ptr<ShardedOptimizerImpl>;

/// `originals` is filled with the parameter that each slice stands for.
ImplPtr make_impl(const py::object& outer, const std::string& kind, bool standard,
                  const py::object& make_inner, const py::dict& originals, Communicator& comm) {
  auto make = [make = share(make_inner)](const std::vector<std::vector<at::Tensor>>& groups) {
    const py::gil_scoped_acquire gil;
    return local_optimizer_of((*make)(groups));
  };
  LocalOptimizerFactory local_factory =
      standard ? standard_factory(kind, make) : LocalOptimizerFactory{kind, make};
  local_factory.is_vetted_for_slices = true;
  if (!standard) {
    local_factory.on_slice = [originals = share(py::object(originals))](
                                 const at::Tensor& slice, const at::Tensor& parameter) {
      const py::gil_scoped_acquire gil;
      (*originals)[py::cast(slice)] = py::cast(parameter);
    };
  }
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

void edit_slices(ShardedOptimizerImpl& impl, const py::function& edit) {
  without_gil([&] {
    impl.step({}, [&] {
      const py::gil_scoped_acquire gil;
      edit();
    });
  });
}

std::vector<py::bytes> all_gather_pickles(const ShardedOptimizerImpl& impl,
                                          const std::string& own) {
  std::vector<std::string> all;
  without_gil([&] {
    impl.comm()->run("an exchange between the optimizer's ranks",
                     [&](const CallScope& scope) { all = all_gather_text(scope, own); });
  });
  return {all.begin(), all.end()};
}

}  // namespace

void bind_sharded_optimizer(py::module_& module) {
  module.def("refuse_whole_model_optimizer", refuse_whole_model_optimizer);
  module.def("model_gradient_norm", model_gradient_norm, WithoutGil());
  module.def("clip_gradients", clip_gradients, WithoutGil());
  module.def("has_sharded_state",
             [](const at::Tensor& parameter) { return !layout_of(parameter).states.empty(); });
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
      .def("edit_slices", edit_slices)
      .def("all_gather_pickles", all_gather_pickles)
      .def("gather_states", gather)
      .def("set_states", set_states);
}

}  // namespace isograd::python

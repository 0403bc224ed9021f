#include <ATen/core/functional.h>

#include "bindings.h"
#include "comm/agreement.h"
#include "gradients/sharded_gradient.h"
#include "interpreter.h"
#include "module_model.h"
#include "sharding/sharded_model.h"
#include "sharding/unshard_scope.h"

namespace isograd::python {
namespace {

/// What `UnshardScope` takes, found once.
struct UnitList {
  std::vector<UnshardScope::Target> all;
};

}  // namespace

void bind_sharded_parameters(py::module_& module) {
  module.def("shard_weights", [](const py::object& part, std::set<std::string> ignored,
                                 const std::string& path, const ShardedOptimizerImpl& optimizer) {
    const std::unique_ptr<Model> model = model_of(part, std::move(ignored));
    without_gil([&] { shard_weights(*model, path, optimizer.comm()); });
  });
  module.def("shard_blank_weights", [](const py::object& whole, std::set<std::string> ignored,
                                       const std::vector<std::vector<std::string>>& unit_paths,
                                       const std::vector<at::Tensor>& blank,
                                       const ShardedOptimizerImpl& optimizer) {
    const auto model = model_of(whole, std::move(ignored), Repeats::Listed);
    const auto units =
        c10::fmap(unit_paths, [](const auto& paths) { return UnitSpec{.paths = paths}; });
    without_gil([&] { shard_blank_weights(*model, units, blank, optimizer.comm()); });
  });
  module.def("all_or_none", [](const ShardedOptimizerImpl& optimizer, const std::string& what,
                               const py::function& action) {
    without_gil([&] {
      all_or_none(*optimizer.comm(), what.c_str(), [&] {
        const py::gil_scoped_acquire gil;
        action();
      });
    });
  });
  module.def("local_range", [](const at::Tensor& parameter) {
    const std::optional<FlatShards> shards = layout_of(parameter).weights;
    return std::pair(shards ? shards->own().begin : 0, local_weights_to_write(parameter));
  });
  module.def("is_sharded_param",
             [](const at::Tensor& tensor) { return ShardedParam::of(tensor) != nullptr; });
  module.def("is_sharded_gradient",
             [](const at::Tensor& tensor) { return ShardedGradient::of(tensor) != nullptr; });
  module.def("lend_if_sharded", UnshardScope::lend_if_sharded, WithoutGil());

  py::class_<UnitList>(module, "UnitList")
      .def(py::init([](const std::vector<at::Tensor>& parameters, const py::handle& listed) {
        UnitList targets{UnshardScope::targets_of(parameters, listed.ptr())};
        // A unit may have no parameters of its own.
        std::erase_if(targets.all, [&](const UnshardScope::Target& target) {
          return !listed.is_none() && target.first->identity(target.second) != listed.ptr();
        });
        return targets;
      }))
      .def(
          "gather", [](const UnitList& self) { return std::make_unique<UnshardScope>(self.all); },
          WithoutGil());
  py::class_<UnshardScope>(module, "UnshardScope")
      .def(
          "end",
          [](UnshardScope& self, const std::vector<at::Tensor>& outputs) { self.end(outputs); },
          WithoutGil())
      .def("end_edit", &UnshardScope::end_edit, WithoutGil());
}

}  // namespace isograd::python

#include <ATen/core/functional.h>

#include <algorithm>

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
  using Targets = std::vector<UnshardScope::Target>;

  /// Whether a call would now compute in a `param_dtype`.
  [[nodiscard]] bool casts() const {
    const Targets& deciding = all.empty() ? nested : all;
    return !deciding.empty() && std::ranges::all_of(deciding, [](const auto& target) {
      const auto& [unsharder, unit] = target;
      return unsharder->has_parameters(unit) &&
             unsharder->precision_of_call(unit) == Precision::Compute;
    });
  }

  Targets all;
  /// For a unit with no parameters of its own, the units inside it.
  Targets nested;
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
  module.def("tensors_left_on", tensors_left_on);
  module.def("is_sharded_param",
             [](const at::Tensor& tensor) { return UnitMember::of(tensor) != nullptr; });
  module.def("is_sealed", is_sealed);
  module.def("stored_dtype", stored_dtype);
  module.def("is_sharded_gradient",
             [](const at::Tensor& tensor) { return ShardedGradient::of(tensor) != nullptr; });
  module.def("lend_if_sharded", UnshardScope::lend_if_sharded, WithoutGil());

  py::class_<UnitList>(module, "UnitList")
      .def(py::init([](const std::vector<at::Tensor>& parameters, const py::handle& listed) {
        UnitList targets;
        for (UnshardScope::Target& target : UnshardScope::targets_of(parameters, listed.ptr())) {
          const bool is_own =
              listed.is_none() || target.first->identity(target.second) == listed.ptr();
          (is_own ? targets.all : targets.nested).push_back(std::move(target));
        }
        return targets;
      }))
      .def("casts", &UnitList::casts, WithoutGil())
      .def(
          "gather_for_call",
          [](const UnitList& self) {
            return std::make_unique<UnshardScope>(self.all, UnitSource::Purpose::Call);
          },
          WithoutGil())
      .def(
          "gather",
          [](const UnitList& self) {
            return std::make_unique<UnshardScope>(self.all, UnitSource::Purpose::Edit);
          },
          WithoutGil());
  py::class_<UnshardScope>(module, "UnshardScope")
      .def(
          "end",
          [](UnshardScope& self, const std::vector<at::Tensor>& outputs) { self.end(outputs); },
          WithoutGil())
      .def("end_edit", &UnshardScope::end_edit, WithoutGil());
}

}  // namespace isograd::python

#include "bindings.h"
#include "interpreter.h"
#include "module_model.h"
#include "sharding/gathering.h"
#include "sharding/sharded_model.h"

namespace isograd::python {
namespace {

/// What `Gathering` takes, found once.
struct Targets {
  std::vector<Gathering::Target> all;
};

}  // namespace

void bind_sharded_parameters(py::module_& module) {
  module.def("shard_weights", [](const py::object& part, std::set<std::string> ignored,
                                 const std::string& path, const Engine& optimizer) {
    const std::unique_ptr<Model> model = model_of(part, std::move(ignored));
    without_gil([&] { shard_weights(*model, path, optimizer.comm()); });
  });
  module.def("has_split_weights",
             [](const at::Tensor& tensor) { return SplitWeights::of(tensor) != nullptr; });

  py::class_<Targets>(module, "Targets")
      .def(py::init([](const std::vector<at::Tensor>& parameters, const py::handle& listed) {
        Targets targets{Gathering::targets_of(parameters, listed.ptr())};
        // A listed module may have no parameters of its own.
        std::erase_if(targets.all, [&](const Gathering::Target& target) {
          return !listed.is_none() && target.first->identity(target.second) != listed.ptr();
        });
        return targets;
      }))
      .def(
          "gather", [](const Targets& self) { return std::make_unique<Gathering>(self.all); },
          WithoutGil());
  py::class_<Gathering>(module, "Gathering")
      .def(
          "end",
          [](Gathering& self, const std::vector<at::Tensor>& outputs, bool edited) {
            using Changes = SplitWeights::Changes;
            self.end(outputs, edited ? Changes::Expected : Changes::IfAutogradSawAny);
          },
          WithoutGil());
}

}  // namespace isograd::python

#include <pybind11/chrono.h>

#include "bindings.h"
#include "elastic/engine.h"
#include "error.h"
#include "interpreter.h"
#include "module_model.h"
#include "python_optimizer.h"
#include "shared_object.h"
#include "values.h"

namespace isograd::python {
namespace {

using elastic::Engine;
using OptimizerKind = elastic::PlainOptimizer::Kind;

/// Gives the optimizer its real `state` back for each use. See _managed_optimizer.py.
class ManagedView final : public Optimizer {
 public:
  ManagedView(const py::object& optimizer, py::object managed)
      : plain_(view_of(optimizer)), managed_(share(std::move(managed))) {}

  [[nodiscard]] std::string kind() const override { return plain_->kind(); }
  [[nodiscard]] std::vector<ParamGroup> groups() const override { return plain_->groups(); }
  void set_settings(std::size_t group, const Fields& settings) override {
    plain_->set_settings(group, settings);
  }
  [[nodiscard]] std::vector<Fields> states() const override {
    std::vector<Fields> states;
    with_real_state([&] { states = plain_->states(); });
    return states;
  }
  void set_states(std::vector<Fields> states) override {
    with_real_state([&] { plain_->set_states(std::move(states)); });
  }

 private:
  void with_real_state(const std::function<void()>& use) const {
    const py::gil_scoped_acquire gil;
    managed_->attr("with_real_state")(py::cpp_function(use));
  }

  const std::shared_ptr<Optimizer> plain_;
  const std::shared_ptr<py::object> managed_;
};

/// `program` is a `_Program` of _elastic.py.
elastic::Program program_of(const py::object& program) {
  const std::shared_ptr<py::object> shared = share(program);
  const py::object model = program.attr("model")();
  const auto view =
      std::make_shared<ManagedView>(program.attr("optimizer"), program.attr("managed"));
  OptimizerKind kind = OptimizerKind::Unknown;
  if (program.attr("is_standard").cast<bool>()) {
    kind = has_fused_kernels(view->kind()) ? OptimizerKind::Fused : OptimizerKind::PerTensor;
  }
  return {.model = model_of(model, {}, Repeats::Listed),
          .root = model.ptr(),
          .optimizer = {view,
                        [shared] {
                          const py::gil_scoped_acquire gil;
                          shared->attr("step_optimizer")();
                        },
                        kind},
          .state =
              [shared] {
                const py::gil_scoped_acquire gil;
                Fields state;
                for (const auto& [key, value] : py::dict(shared->attr("state")())) {
                  const auto name = key.cast<std::string>();
                  state[name] = to_value(value, "state['" + name + "']", from_numpy);
                }
                return state;
              },
          .set_state =
              [shared](const Fields& state) {
                const py::gil_scoped_acquire gil;
                shared->attr("set_state")(to_dict(state));
              },
          .modes =
              [shared] {
                const py::gil_scoped_acquire gil;
                return shared->attr("modes")().cast<std::vector<bool>>();
              },
          .set_modes =
              [shared](const std::vector<bool>& modes) {
                const py::gil_scoped_acquire gil;
                shared->attr("set_modes")(modes);
              },
          .is_interrupt =
              [](const std::exception& error) {
                const py::gil_scoped_acquire gil;
                const auto* raised = dynamic_cast<const py::error_already_set*>(&error);
                return raised != nullptr && !raised->matches(PyExc_Exception);
              },
          .backward =
              [](const at::Tensor& loss) {
                const py::gil_scoped_acquire gil;
                py::cast(loss).attr("backward")();
              },
          .load =
              [shared](const checkpoint::Path& path) {
                const py::gil_scoped_acquire gil;
                shared->attr("load")(py::bytes(path.native()));
              },
          .on_generation =
              [shared](const std::shared_ptr<Communicator>& comm) {
                const py::gil_scoped_acquire gil;
                shared->attr("on_generation")(dropped_without_gil(comm));
              },
          .rethrow = raise_through_autograd};
}

std::shared_ptr<Engine> make_engine(const py::object& program, const py::dict& units,
                                    std::int64_t microbatches, int sharding, std::uint64_t seed,
                                    std::optional<checkpoint::StepFolders> checkpoints,
                                    std::string address, std::optional<int> rank,
                                    std::optional<int> size, std::optional<Milliseconds> timeout,
                                    bool exact) {
  elastic::Program converted = program_of(program);
  for (const auto& [module, paths] : units) {
    converted.units.push_back({module.ptr(), paths.cast<std::vector<std::string>>()});
  }
  return dropped_without_gil(make_process_local<Engine>(
      std::move(converted),
      elastic::EngineOptions{microbatches,
                             sharding,
                             seed,
                             std::move(checkpoints),
                             {std::move(address), rank, size, timeout, exact}}));
}

double run_step(Engine& engine, const py::function& loss_of, std::optional<double> max_norm) {
  const py::gil_scoped_release no_gil;
  return engine.step(
      [&](std::int64_t step, std::int64_t index, std::uint64_t seed) {
        const py::gil_scoped_acquire gil;
        const auto [value, count] =
            loss_of(step, index, seed).cast<std::pair<at::Tensor, std::optional<std::int64_t>>>();
        return Loss(value, count);
      },
      max_norm);
}

std::optional<std::vector<py::dict>> whole_states_of(Engine& engine) {
  const std::optional<std::vector<Fields>> states = engine.whole_states();
  return states ? std::optional(c10::fmap(*states, to_dict)) : std::nullopt;
}

}  // namespace

void bind_elastic(py::module_& module) {
  py::class_<Engine, checkpoint::StateKeeper, std::shared_ptr<Engine>>(module, "ElasticEngine")
      .def(py::init(&make_engine))
      .def("start", &Engine::start, WithoutGil())
      .def("step", run_step)
      .def("should_stop", &Engine::should_stop)
      .def("whole_states", whole_states_of)
      .def_property_readonly("steps", &Engine::steps)
      .def_property_readonly("rank", &Engine::rank)
      .def_property_readonly("size", &Engine::size);
}

}  // namespace isograd::python

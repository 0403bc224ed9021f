#include "verify/verify.h"

#include <pybind11/stl.h>

#include "bindings.h"
#include "interpreter.h"
#include "module_model.h"
#include "shared_object.h"

namespace isograd::python {
namespace {

/// Forwards to a `_ModelUnderTest` of isograd/_verification.py.
class PythonModelUnderTest final : public verification::ModelUnderTest {
 public:
  explicit PythonModelUnderTest(const py::object& object)
      : object_(share(object)), model_(model_of(object.attr("model"), {})) {}

  [[nodiscard]] const Model& model() const override { return *model_; }
  void zero_dropout() override { call("zero_dropout"); }
  void stop_training() override { call("stop_training"); }
  bool step() override { return call<bool>("step"); }
  void update(const std::vector<at::Tensor>& parameters) override { call("update", parameters); }

  Loss loss(int replica) override {
    return std::make_from_tuple<Loss>(
        call<std::pair<at::Tensor, std::optional<std::int64_t>>>("loss", replica));
  }

 private:
  template <typename Result = void, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) {
    const py::gil_scoped_acquire gil;
    return object_->attr(method)(arguments...).template cast<Result>();
  }

  std::shared_ptr<py::object> object_;
  std::unique_ptr<Model> model_;
};

const char* name_of(Difference::Cause cause) {
  switch (cause) {
    case Difference::Cause::NeverReduced:
      return "never_reduced";
    case Difference::Cause::Summed:
      return "summed";
    case Difference::Cause::Scaled:
      return "scaled";
    case Difference::Cause::RankMissing:
      return "rank_missing";
    case Difference::Cause::StageMissing:
      return "stage_missing";
    case Difference::Cause::UnequalCounts:
      return "unequal_counts";
    case Difference::Cause::NoGradient:
      return "no_gradient";
    case Difference::Cause::ExtraGradient:
      return "extra_gradient";
    case Difference::Cause::NotFinite:
      return "not_finite";
    case Difference::Cause::Gradient:
      return "gradient";
    case Difference::Cause::Update:
      return "update";
    case Difference::Cause::Unknown:
      break;
  }
  return "unknown";
}

py::tuple run(const py::function& make, Communicator& comm, bool has_own_step,
              std::optional<int> replicas, std::optional<double> tolerance) {
  const auto make_model = [&] {
    const py::gil_scoped_acquire gil;
    return std::make_unique<PythonModelUnderTest>(make());
  };
  Verification result;
  without_gil([&] {
    result = verification::verify({make_model, has_own_step, replicas, tolerance}, comm);
  });
  py::list differences;
  for (const auto& [name, of, error, ranks, cause, message] : result.differences) {
    const char* what = of == Difference::Of::Gradient ? "gradient" : "weight";
    differences.append(py::make_tuple(name, what, error, ranks, name_of(cause), message));
  }
  return py::make_tuple(differences, result.without_dropout, result.summary);
}

}  // namespace

void bind_verify(py::module_& module) {
  module.def("verify", run);
  module.def("refuse_synchronised_norm", verification::refuse_synchronised_norm);
  module.def("refuse_lone_optimizer", verification::refuse_lone_optimizer);
}

}  // namespace isograd::python

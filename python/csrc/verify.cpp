#include "verify/verify.h"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include <array>

#include "bindings.h"
#include "compat/tensor.h"
#include "gradients/dtype_observer.h"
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
  void update(const std::vector<at::Tensor>& parameters) override { call("update", parameters); }

  [[nodiscard]] at::Tensor parameter(const std::string& name) const override {
    return call<std::optional<at::Tensor>>("parameter", name).value_or(at::Tensor());
  }

  [[nodiscard]] std::optional<verification::LocalPart> local_part(
      const at::Tensor& tensor) const override {
    if (!is_python_subclass(tensor)) {
      return std::nullopt;
    }
    const auto part = call<std::optional<std::pair<at::Tensor, at::Tensor>>>("local_part", tensor);
    return part ? std::optional(verification::LocalPart{part->first, part->second}) : std::nullopt;
  }

  void watch_gradients(verification::GradientWatcher watcher) override {
    call("watch_gradients", watcher);
  }

  verification::StepReport step() override {
    const auto [has_optimizer, norm] = call<std::pair<bool, std::optional<at::Tensor>>>("step");
    for (const at::ScalarType dtype : call<std::vector<at::ScalarType>>("fsdp_dtypes")) {
      DtypeObserver::report(dtype);
    }
    return {has_optimizer, norm.value_or(at::Tensor())};
  }

  Loss loss(int batch) override {
    return std::make_from_tuple<Loss>(
        call<std::pair<at::Tensor, std::optional<std::int64_t>>>("loss", batch));
  }

 private:
  template <typename Result = void, typename... Arguments>
  Result call(const char* method, const Arguments&... arguments) const {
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
    case Difference::Cause::PartialNotSummed:
      return "partial_not_summed";
    case Difference::Cause::SummedAgain:
      return "summed_again";
    case Difference::Cause::CountedTwice:
      return "counted_twice";
    case Difference::Cause::Unknown:
      break;
  }
  return "unknown";
}

/// `make` must outlive the result.
verification::ModelFactory factory_of(const py::function& make) {
  return [&make] {
    const py::gil_scoped_acquire gil;
    return std::make_unique<PythonModelUnderTest>(make());
  };
}

py::tuple run(const py::function& make, const std::optional<py::function>& make_parallel,
              Communicator& comm, bool has_own_step, std::optional<int> replicas,
              std::optional<double> tolerance, int microbatches, std::optional<double> max_norm) {
  const verification::VerifyArguments arguments{
      .make = factory_of(make),
      .make_parallel = make_parallel ? factory_of(*make_parallel) : nullptr,
      .settings = {has_own_step, replicas, tolerance, microbatches, max_norm}};
  Verification result;
  without_gil([&] { result = verification::verify(arguments, comm); });
  py::list differences;
  for (const auto& [name, of, error, ranks, cause, message] : result.differences) {
    static constexpr std::array kKinds{"gradient", "weight", "norm"};
    const char* what = kKinds.at(static_cast<std::size_t>(of));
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

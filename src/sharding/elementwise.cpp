#include "sharding/elementwise.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/randn.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <isograd/error.h>

#include "base/text.h"
#include "compat/generator.h"
#include "device/errors.h"
#include "device/random.h"

namespace isograd {
namespace {

constexpr std::int64_t kMatrixSize = 16;
constexpr std::int64_t kCornerSize = 4;
/// Some optimizers start with plain steps.
constexpr int kCornerSteps = 12;

/// How much the optimizer changes the corner, in a parameter of the first `size` rows and columns.
at::Tensor change_of_corner(const StepFactory& make, std::int64_t size, c10::Device device) {
  const auto restore =
      c10::make_scope_exit([&, state = random_state(device)] { set_random_state(device, state); });
  const at::Generator own = make_cpu_generator(0);
  const auto noise = [&] {
    const at::Tensor matrix = at::randn({kMatrixSize, kMatrixSize}, own, at::kFloat);
    return matrix.narrow(0, 0, size).narrow(1, 0, size).contiguous().to(device);
  };
  const at::Tensor start = noise();
  const at::Tensor parameter = start.clone().requires_grad_();
  const std::function<void()> step = make(parameter);
  const c10::NoGradGuard no_grad;
  for (int index = 0; index < kCornerSteps; ++index) {
    parameter.mutable_grad() = noise();
    step();
  }
  return (parameter - start).cpu().narrow(0, 0, kCornerSize).narrow(1, 0, kCornerSize);
}

}  // namespace

void require_elementwise(const std::string& kind, const StepFactory& make, c10::Device device) {
  std::string finding = "needs whole matrices";
  try {
    const at::Tensor in_matrix = change_of_corner(make, kMatrixSize, device);
    const at::Tensor alone = change_of_corner(make, kCornerSize, device);
    if ((in_matrix - alone).norm().item<double>() <= 1e-3 * alone.norm().item<double>()) {
      return;
    }
  } catch (const std::exception& error) {
    finding =
        text("may need whole matrices (a trial on a small one failed: ", message_of(error), ")");
  }
  throw UsageError(text(kind, " ", finding,
                        ", but under tensor parallelism a rank has only slices. Give the split "
                        "parameters to an elementwise optimizer, such as AdamW."));
}

void require_elementwise(const LocalOptimizerFactory& local_factory, std::size_t groups,
                         std::size_t group, c10::Device device) {
  const auto make = [&](const at::Tensor& parameter) {
    std::vector<std::vector<at::Tensor>> parameters(groups);
    parameters[group] = {parameter};
    const std::shared_ptr<LocalOptimizer> local = local_factory.make(parameters);
    // A schedule may start from zero.
    if (local->groups().at(group).settings.contains("lr")) {
      local->set_settings(group, {{"lr", 1e-2}});
    }
    return [local] { local->step(); };
  };
  require_elementwise(local_factory.kind, make, device);
}

}  // namespace isograd

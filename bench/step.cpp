// Times a training step. Each case is the name of a workload.

#include <isograd/isograd.h>
#include <torch/torch.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "gloo.h"
#include "mpi_job.h"
#include "rounds.h"
#include "torch_reducer.h"
#include "trainer.h"
#include "workloads.h"

namespace bench {
namespace {

torch::Tensor flat_gradient(Trainer& trainer) {
  trainer.compute_gradients();
  return torch::nn::utils::parameters_to_vector(trainer.gradients());
}

/// Checks the second backward, because reducers rearrange their buckets after the first.
void verify(const std::string& name, Trainer& trainer, const torch::Tensor& expected) {
  trainer.compute_gradients();
  const auto error = ((flat_gradient(trainer) - expected).norm() / expected.norm()).item<double>();
  if (!(error < 1e-5)) {
    throw std::runtime_error(
        c10::str(name, " did not average the gradients: the relative error is ", error, "."));
  }
}

void run(const isograd::Group& world, const std::vector<std::string>& arguments) {
  const Plan plan(arguments);
  const std::vector<ReducerSettings> peers = reducer_settings(make_gloo_groups(world));
  print_setup(world);

  for (const std::string& workload : plan.cases) {
    const auto new_copy = [&] { return make_workload(workload, world.rank()); };

    Trainer alone(new_copy());
    std::vector<Contender> contenders{{"alone", "default", [&] { alone.step(); }}};
    const torch::Tensor average = flat_gradient(alone) / world.size();
    mpi_sum(average);

    const auto enter = [&](const std::string& name, const std::string& settings,
                           const Workload& copy) {
      const auto trainer = std::make_shared<Trainer>(copy);
      verify(name, *trainer, average);
      contenders.push_back({name, settings, [trainer] { trainer->step(); }});
    };
    const Workload ours = new_copy();
    const isograd::DataParallel parallel(ours.model, world);
    enter("isograd", "default", ours);
    for (const ReducerSettings& settings : peers) {
      enter("c10d::Reducer", settings.name, with_torch_reducer(new_copy(), settings));
    }
    compete(workload, contenders, plan, world);
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_under_mpi(argc, argv, bench::run);
}

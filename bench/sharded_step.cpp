// Times a training step with sharded state and gradients. Each case is the name of a workload.

#include <isograd/isograd.h>
#include <torch/torch.h>

#include <cmath>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

#include "mpi_job.h"
#include "rounds.h"
#include "trainer.h"
#include "workloads.h"

namespace bench {
namespace {

/// How much a few steps lower this rank's loss. Another gradient or update would give another drop.
double drop_in_loss(const Workload& workload, const std::function<void()>& step) {
  const auto before = workload.loss().item<double>();
  for (int count = 0; count < 3; ++count) {
    step();
  }
  return before - workload.loss().item<double>();
}

class ShardedTrainer {
 public:
  enum class Sharded : std::uint8_t { State, Gradients };

  ShardedTrainer(Workload workload, const isograd::Group& world, Sharded sharded)
      : workload_(std::move(workload)),
        optimizer_(workload_.model->parameters(), torch::optim::AdamWOptions(kLearningRate), world),
        parallel_(workload_.model, sharded == Sharded::State
                                       ? isograd::DataParallel::Recipients(world)
                                       : optimizer_) {}

  Contender enter(const std::string& name, double expected_drop) {
    const auto step = [this] {
      optimizer_.zero_grad();
      workload_.loss().backward();
      optimizer_.step();
    };
    if (const double drop = drop_in_loss(workload_, step);
        !(std::abs(drop / expected_drop - 1) < 0.05)) {
      throw std::runtime_error(
          c10::str(name, " lowered the loss by ", drop, ", not ", expected_drop, "."));
    }
    return {name, "default", step};
  }

 private:
  Workload workload_;
  isograd::ShardedOptimizer optimizer_;
  isograd::DataParallel parallel_;
};

void run(const isograd::Group& world, const std::vector<std::string>& arguments) {
  const Plan plan(arguments);
  print_setup(world);
  for (const std::string& workload : plan.cases) {
    const auto new_copy = [&] { return make_workload(workload, world.rank()); };
    Trainer alone(new_copy());
    const Workload replica = new_copy();
    const isograd::DataParallel parallel(replica.model, world);
    Trainer unsharded(replica);
    const double drop = drop_in_loss(replica, [&] { unsharded.step(); });
    ShardedTrainer state(new_copy(), world, ShardedTrainer::Sharded::State);
    ShardedTrainer gradients(new_copy(), world, ShardedTrainer::Sharded::Gradients);
    compete(workload,
            {{"alone", "default", [&] { alone.step(); }},
             // Shows how much a divided update can save at most.
             {"no update", "default", [&] { alone.compute_gradients(); }},
             {"unsharded", "default", [&] { unsharded.step(); }},
             state.enter("level 1", drop),
             gradients.enter("level 2", drop)},
            plan, world);
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_under_mpi(argc, argv, bench::run);
}

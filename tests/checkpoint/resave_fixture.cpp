// Loads the fixture on each rank of a job, and saves it from C++ at the path that it is given.

#include <isograd/checkpoint.h>
#include <isograd/init.h>
#include <isograd/sharded_optimizer.h>
#include <torch/optim/adam.h>

#include "checkpoint/trainer.h"

int main(int /*argc*/, char** argv) {
  const isograd::Group world = isograd::init();
  const auto model = isograd::testing::fixture_model();
  const auto parameters = model->named_parameters();
  isograd::ShardedOptimizer optimizer({parameters["head.bias"], parameters["head.weight"]},
                                      torch::optim::AdamOptions(), world);
  const std::filesystem::path fixture = isograd::testing::fixture();
  const c10::IValue extra = isograd::load(fixture, {.model = model, .optimizer = &optimizer});
  isograd::save(argv[1], {.model = model,
                          .optimizer = &optimizer,
                          .extra = extra,
                          .rank_state = isograd::load_rank_states(fixture).at(world.rank())});
}

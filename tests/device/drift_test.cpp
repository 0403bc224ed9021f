#include <ATen/ATen.h>
#include <isograd/data_parallel.h>
#include <torch/nn/module.h>

#include "device/rig.h"

namespace isograd::testing {
namespace {

TEST_P(BetweenRanks, AnEditOfAWeightOnTheDeviceIsNamedWithinAHundredSteps) {
  run([](const Rank& rank) {
    const auto model = std::make_shared<torch::nn::Module>();
    const at::Tensor weight = model->register_parameter("weight", at::ones({200}).to(rank.device));
    const DataParallel parallel(model, rank.world);
    const auto train = [&](int steps) {
      for (int step = 0; step < steps; ++step) {
        model->zero_grad();
        (weight * weight).sum().backward();
      }
    };
    train(75);
    weight.detach().narrow(0, 30, 1).add_(rank.world.rank() == 1 ? 1e-6 : 0);
    EXPECT_THAT(error_of<MismatchError>([&] { train(100); }),
                ::testing::HasSubstr("weight has drifted on rank 1"));
  });
}

}  // namespace
}  // namespace isograd::testing

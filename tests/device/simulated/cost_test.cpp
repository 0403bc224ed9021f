// What a step costs on a device: kernels, reserved memory, and waits of the host.

#include <ATen/ATen.h>

#include <limits>

#include "device/chain.h"
#include "device/simulated/device.h"
#include "device/simulated/scheduler.h"
#include "support/warnings.h"

namespace isograd::testing {
namespace {

constexpr std::int64_t kMatrixBytes = Chain::kWidth * Chain::kWidth * sizeof(float);
/// Enough for the buckets and level 3's scripts to settle. The next step makes none of the calls 1,
/// 2, 4, 8 or 16, in which level 3 reads checksums.
constexpr int kWarmUpSteps = 5;

template <typename Action>
int kernels_of(const Action& action) {
  const int before = simulated::kernels();
  action();
  return simulated::kernels() - before;
}

/// The kernels that isograd adds to two accumulated passes, clipping and the update.
int own_kernels(const Rank& rank, int level, const ChainShape& shape,
                const DataParallelOptions& options) {
  const at::Tensor batch = chain_rows(0).to(rank.device);
  ChainTrainer trainer(rank, level, shape, options);
  const auto step = [&] {
    trainer.optimizer->zero_grad();
    for (int pass = 0; pass < (level > 1 ? 2 : 1); ++pass) {
      trainer.model->loss(batch).backward();
    }
    dynamic_cast<ShardedOptimizer&>(*trainer.optimizer).clip_grad_norm(1);
    trainer.optimizer->step();
  };
  for (int index = 0; index < kWarmUpSteps; ++index) {
    step();
  }
  const Chain plain(rank.device,
                    {shape.layers, shape.matrices, options.param_dtype.value_or(shape.dtype)});
  const int of_a_pass = kernels_of([&] { plain.loss(batch).backward(); });
  return kernels_of(step) - ((level > 1 ? 2 : 1) * of_a_pass);
}

TEST_P(BetweenDevices, KernelsDoNotGrowWithTheParametersOfABucket) {
  run([](const Rank& rank) {
    const auto expect_constant = [&](int level, at::ScalarType dtype, DataParallelOptions options) {
      options.check_drift = false;
      EXPECT_EQ(own_kernels(rank, level, {2, 6, dtype}, options),
                own_kernels(rank, level, {2, 2, dtype}, options))
          << "at level " << level << " in " << dtype;
    };
    for (const int level : {1, 2, 3}) {
      expect_constant(level, at::kFloat, {});
      expect_constant(level, at::kBFloat16, {});
    }
    expect_constant(3, at::kFloat, {.param_dtype = at::kBFloat16, .reduce_dtype = at::kFloat});
    rank.synchronize();
  });
}

TEST_P(BetweenDevices, ReservedMemoryDoesNotGrowWhenTheHostRunsAhead) {
  for (const int level : {2, 3}) {
    run([level](const Rank& rank) {
      ChainTrainer trainer(rank, level, {.layers = 16},
                           {.bucket_bytes = kMatrixBytes, .check_drift = false});
      const at::Tensor batch = chain_rows(0).to(rank.device);
      const auto keep_pace = [&](int /*layer*/, const at::Tensor& output) {
        rank.synchronize();
        output.register_hook([&](const at::Tensor&) { rank.synchronize(); });
      };
      for (int step = 0; step < kWarmUpSteps; ++step) {
        trainer.step(batch, keep_pace);
      }
      rank.synchronize();
      const std::size_t in_step = simulated::reserved_bytes();
      const int waits = simulated::host_waits();
      rig::hold(current_stream(rank.device));
      trainer.step(batch);
      trainer.step(batch);
      EXPECT_EQ(simulated::host_waits(), waits);
      EXPECT_LE(simulated::reserved_bytes() - in_step, 2 * kMatrixBytes) << "at level " << level;
      rank.synchronize();
    });
  }
}

TEST_P(BetweenDevices, ASteadyPassOfLevelThreeDoesNotWaitForTheOtherHosts) {
  run([](const Rank& rank) {
    constexpr int kLayers = 12;
    ChainTrainer trainer(rank, 3, {.layers = kLayers},
                         {.bucket_bytes = kMatrixBytes, .check_drift = false});
    const at::Tensor batch = chain_rows(0).to(rank.device);
    for (int step = 0; step < kWarmUpSteps; ++step) {
      trainer.step(batch);
    }
    // Rank 1 stays early in each pass until rank 0 is near its end.
    const auto meet = [&](bool is_early, bool is_late) {
      if (rank.world.rank() == 0 && is_late) {
        rank.world.send(at::ones({1}), 1);
      } else if (rank.world.rank() == 1 && is_early) {
        rank.world.recv(at::empty({1}), 0);
      }
    };
    trainer.step(batch, [&](int layer, const at::Tensor& output) {
      meet(layer == 0, layer == kLayers - 1);
      output.register_hook(
          [&, layer](const at::Tensor&) { meet(layer == kLayers - 3, layer == 0); });
    });
    rank.synchronize();
    EXPECT_TRUE(trainer.model->weights().front().isfinite().all().item<bool>());
  });
}

TEST_P(BetweenDevices, AGradientThatIsNotFiniteIsNamedWithoutAWaitForTheDevice) {
  for (const int level : {0, 2}) {
    run([level](const Rank& rank) {
      ChainTrainer trainer(rank, level, {}, {.check_drift = false});
      const at::Tensor batch = chain_rows(0).to(rank.device);
      trainer.step(batch);
      const Warnings warnings;
      const at::Tensor third = trainer.model->parameters()[2];
      const unsigned hook = third.register_hook([&](const at::Tensor& gradient) {
        return rank.world.rank() == 1 ? gradient * std::numeric_limits<float>::infinity()
                                      : gradient;
      });
      const int waits = simulated::host_waits();
      trainer.model->loss(batch).backward();
      EXPECT_EQ(simulated::host_waits(), waits);
      third.remove_hook(hook);
      rank.synchronize();
      trainer.step(batch);
      EXPECT_THAT(warnings.await(), ::testing::ElementsAre(::testing::HasSubstr(
                                        "The gradient of 2.weight0 is not finite on rank 1,")));
      rank.synchronize();
      rank.world.barrier();
    });
  }
}

}  // namespace
}  // namespace isograd::testing

// What only the simulated device can show: which kernels were launched, and in which order.

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include "device/simulated/device.h"
#include "device/trial.h"

namespace isograd::testing {
namespace {

TEST_P(OnTheDevice, ABucketIsPackedWithOneKernel) {
  run([](const Rank& rank) {
    const std::vector<std::string> names{"a", "b", "c", "d", "e", "f"};
    for (const bool views : {true, false}) {
      Trial trial(rank, names);
      trial.wrap({.bucket_bytes = 192, .gradient_as_bucket_view = views, .overlap = true});
      int kernels = 0;
      for (int step = 0; step < 3; ++step) {
        const at::Tensor loss = loss_of(trial.model->layers(names, trial.begin_step()));
        kernels = -simulated::copy_kernels();
        loss.backward();
        kernels += simulated::copy_kernels();
      }
      EXPECT_EQ(kernels, views ? 2 : 4);
    }
  });
}

TEST_P(BetweenDevices, BucketsLeaveWhileBackwardRuns) {
  run([](const Rank& rank) {
    Trial trial(rank, {"a", "b", "c"});
    trial.wrap({.bucket_bytes = 64});
    std::size_t launched = 0;
    for (int step = 0; step < 2; ++step) {
      const at::Tensor hidden = trial.model->layers({"a"}, trial.begin_step());
      hidden.register_hook([&, before = simulated::launches().size()](const at::Tensor&) {
        launched = simulated::launches().size() - before;
      });
      loss_of(trial.model->layers({"b", "c"}, hidden)).backward();
    }
    EXPECT_EQ(launched, 2);
    rank.synchronize();
  });
}

TEST_P(BetweenDevices, RanksThatReachTwoModelsInDifferentOrdersLaunchInOne) {
  run([](const Rank& rank) {
    Trial older(rank, {"a", "b"});
    Trial younger(rank, {"a", "b"});
    older.wrap({.bucket_bytes = 64});
    younger.wrap({.bucket_bytes = 64});
    const bool even = rank.world.rank() % 2 == 0;
    const Matrices& first = *(even ? older : younger).model;
    const Matrices& second = *(even ? younger : older).model;
    for (int step = 0; step < 3; ++step) {
      younger.model->zero_grad();
      loss_of(second.layers({"a", "b"}, first.layers({"a", "b"}, older.begin_step()))).backward();
    }
    // The buckets have equal sizes, so another order would mix the models' gradients.
    for (const Trial* trial : {&older, &younger}) {
      const at::Tensor own = (*trial->model)["a"].grad().cpu();
      const at::Tensor first_rank = own.clone();
      rank.world.broadcast(first_rank, 0);
      EXPECT_TRUE(own.equal(first_rank));
    }
  });
}

/// Wraps on a stream that is held, and at once reads a weight on another.
bool starts_from_rank_zero(const Rank& rank) {
  Trial trial(rank, {"a"});
  const c10::Stream construction = rank.new_stream();
  rig::hold(construction);
  {
    const c10::StreamGuard guard(construction);
    trial.wrap({});
  }
  const bool same = (*trial.model)["a"].cpu().equal(Matrices({"a"}, at::kCPU, 0)["a"]);
  rank.synchronize();
  return same;
}

TEST_P(BetweenDevices, AnyStreamSeesTheInitialWeights) {
  run([](const Rank& rank) {
    EXPECT_TRUE(starts_from_rank_zero(rank));
    omit_for_test(Safeguard::Result);
    EXPECT_EQ(starts_from_rank_zero(rank), rank.world.rank() == 0);
  });
}

}  // namespace
}  // namespace isograd::testing

// A pipeline on a device, with the stream of its accumulators or of its calls held back.

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>

#include "device/rig.h"
#include "pipeline/twins.h"

namespace isograd::testing {
namespace {

::testing::AssertionResult train(const Rank& rank, PipelineOptions options,
                                 bool hold_accumulators) {
  const c10::Stream construction = rank.new_stream();
  const c10::Stream calls = rank.new_stream();
  c10::StreamGuard guard(construction);
  options.device = rank.device;
  options.microbatches = 5;
  options.bucket_bytes = 64;
  PipelineTwins twins(rank.world, options);
  guard.reset_stream(calls);
  for (int step = 0; step < 3; ++step) {
    rank.synchronize();
    twins.clear_gradients();
    if (step == 2) {
      rig::delay(hold_accumulators ? construction : calls);
    }
    const auto [inputs, targets] = rows_of(twins.pipeline.replica(), step, 503);
    twins.pipeline.forward_backward(inputs, targets);
    twins.run_reference(step, std::vector<std::int64_t>(twins.pipeline.replicas(), 503));
  }
  return twins.gradients_match();
}

TEST_P(OnEveryRoute, APipelineIsRightWithHeldStreams) {
  run([](const Rank& rank) {
    EXPECT_TRUE(train(rank, {}, true));
    EXPECT_TRUE(train(rank, {.stages = 1}, true));
    EXPECT_TRUE(train(rank, {.schedule = Schedule::GPipe, .shared = Shared::Transmit}, false));
    EXPECT_TRUE(train(rank, {.schedule = Schedule::Interleaved, .recompute = true}, true));
  });
}

TEST_P(BetweenDevices, ThreeStagesOfTwoReplicasAreRightWithHeldStreams) {
  const int stages = std::min(GetParam().ranks, 3);
  const Route route{"", 2 * stages, Route::Over::Device};
  if (const std::string obstacle = rig::obstacle(route); !obstacle.empty()) {
    GTEST_SKIP() << obstacle;
  }
  run_ranks({route.ranks}, [&](const Group& world) {
    const Rank rank{world, rig::set_up(route, world)};
    for (const Schedule schedule :
         {Schedule::OneForwardOneBackward, Schedule::GPipe, Schedule::Interleaved}) {
      for (const Shared shared : {Shared::Replicate, Shared::Transmit}) {
        EXPECT_TRUE(train(rank, {.stages = stages, .schedule = schedule, .shared = shared},
                          shared == Shared::Replicate));
      }
    }
  });
}

}  // namespace
}  // namespace isograd::testing

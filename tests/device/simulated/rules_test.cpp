// What goes wrong on real GPUs, by the rules of the simulated one.

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include <csignal>
#include <cstdlib>
#include <thread>

#include "comm/c10d/device_group.h"
#include "comm/communicator.h"
#include "device/chain.h"
#include "device/simulated/device.h"
#include "device/simulated/scheduler.h"
#include "pipeline/twins.h"

namespace isograd::testing {
namespace {

using namespace std::chrono_literals;

TEST_P(BetweenDevices, AllUsersOfTheSameRanksShareOneProcessGroup) {
  run([](const Rank& rank) {
    const at::Tensor batch = chain_rows(0).to(rank.device);
    rank.world.split(0, 0).all_reduce(batch.clone());
    for (const int level : {3, 0, 2}) {
      ChainTrainer trainer(rank, level);
      trainer.step(batch);
      clip_grad_norm(trainer.model, 1);
    }
    EXPECT_EQ(simulated::process_groups(), 1);
    rank.synchronize();
  });
}

TEST_P(BetweenDevices, ARankMayDropItsWrapperAlone) {
  run([](const Rank& rank) {
    std::optional<ChainTrainer> trainer(std::in_place, rank, 3);
    trainer->step(chain_rows(0).to(rank.device));
    if (rank.world.rank() == 0) {
      trainer.reset();
    }
    // An abort would have waited for the other ranks, and ended the group for them too.
    const at::Tensor count = at::ones({}).to(rank.device);
    rank.world.all_reduce(count);
    EXPECT_EQ(count.item<float>(), rank.world.size());
    EXPECT_EQ(simulated::process_groups(), 1);
  });
}

TEST(SimulatedDevice, ARankMayEndItsJobWhileAnotherKeepsItsOwn) {
  const ScratchFolder folder;
  fork_ranks({2}, [&](int rank) {
    const auto join = [&](const char* name) {
      return init({"file://" + (folder.path() / name).string(), rank, 2});
    };
    const Group witness = join("witness");
    std::optional<Group> world = join("world");
    const at::Tensor count = at::ones({}).to(select_device(*world));
    world->all_reduce(count);
    EXPECT_EQ(count.item<float>(), 2);
    if (rank == 0) {
      world.reset();
    }
    witness.barrier();
  });
}

/// Launches on two process groups in one order, while each rank's device gets to another one first.
void launch_on_two_groups(const Rank& rank, Milliseconds timeout) {
  const std::vector groups{rank.world, rank.world.split(0, -rank.world.rank())};
  const at::Tensor counts = at::ones({2}).to(rank.device);
  for (const Group& group : groups) {
    group.all_reduce(counts.clone());
    Internals::comm(group)->info().timeout.set(timeout);
  }
  rank.synchronize();
  simulated::set_resident_kernels(1);
  // It goes on only once the other group's kernel has had the time to take the only place.
  const auto launched = std::make_shared<std::atomic<bool>>();
  simulated::enqueue(Internals::comm(groups[rank.world.rank() % 2])->device_group()->stream().id(),
                     [launched] {
                       launched->wait(false);
                       std::this_thread::sleep_for(500ms);
                     });
  const Work first = groups[0].all_reduce_async(counts[0]);
  const Work second = groups[1].all_reduce_async(counts[1]);
  *launched = true;
  launched->notify_all();
  first.wait();
  second.wait();
  rank.synchronize();
  Internals::comm(rank.world)->job().status().check();
  EXPECT_TRUE(counts.cpu().eq(rank.world.size()).all().item<bool>());
}

TEST_P(BetweenDevices, KernelsOfDifferentGroupsStartInTheOrderOfTheirLaunch) {
  run([](const Rank& rank) { launch_on_two_groups(rank, 60s); });
}

TEST_P(BetweenDevices, WithoutThatOrderTheyWaitForEachOther) {
  run([](const Rank& rank) {
    ::setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "0", 1);
    EXPECT_THAT(error_of<TimeoutError>([&] { launch_on_two_groups(rank, 3s); }),
                ::testing::HasSubstr("did not end"));
  });
}

TEST_P(BetweenDevices, APipelineWithTiedWeightsRunsOnADeviceThatKeepsSynchronising) {
  run([](const Rank& rank) {
    Internals::comm(rank.world)->info().timeout.set(60s);
    rig::impose_hardships();
    for (const Schedule schedule :
         {Schedule::OneForwardOneBackward, Schedule::GPipe, Schedule::Interleaved}) {
      PipelineOptions options;
      options.device = rank.device;
      options.schedule = schedule;
      options.microbatches = 4;
      options.bucket_bytes = 64;
      PipelineTwins twins(rank.world, options);
      for (int step = 0; step < 3; ++step) {
        const int before = simulated::transfers();
        twins.clear_gradients();
        twins.expect_call(step, {8});
        EXPECT_GE(simulated::transfers() - before, 2 * 4);
      }
    }
  });
}

TEST_P(BetweenDevices, AStageWithNoMemoryForAMessageAbortsOnlyTheCall) {
  run([](const Rank& rank) {
    PipelineOptions options;
    options.device = rank.device;
    options.microbatches = 2;
    PipelineTwins twins(rank.world, options);
    if (rank.world.rank() == 1) {
      simulated::fail_allocation_of(7 * kFeatures * sizeof(float));
    }
    EXPECT_THAT(error_of<StepAbortedError>([&] { twins.expect_call(0, {14}); }),
                ::testing::HasSubstr("out of memory"));
    twins.clear_gradients();
    twins.expect_call(1, {14});
  });
}

TEST_P(OnTheDevice, TheWatchdogDoesNotSpoilTheCaptureOfAGraph) {
  run([](const Rank& rank) {
    const at::Tensor tensor = at::ones({2}).to(rank.device);
    rank.world.all_reduce(tensor);
    rig::hold(current_stream(rank.device));
    rank.world.all_reduce(tensor);
    simulated::set_capturing(true);
    std::this_thread::sleep_for(300ms);
    EXPECT_TRUE(simulated::set_capturing(false));
    rank.synchronize();
  });
}

TEST_P(BetweenDevices, TheWatchdogOutlivesAFailedQuery) {
  run(
      [](const Rank& rank) {
        const at::Tensor tensor = at::ones({2}).to(rank.device);
        rank.world.all_reduce(tensor);
        rank.synchronize();
        if (rank.world.rank() == 1) {
          rig::hold(current_stream(rank.device));
        }
        rank.world.all_reduce(tensor);
        simulated::set_queries_failing(true);
        std::this_thread::sleep_for(300ms);
        simulated::set_queries_failing(false);
        if (rank.world.rank() == 1) {
          static_cast<void>(std::raise(SIGKILL));
        }
        rank.synchronize();
        EXPECT_THROW(rank.world.barrier(), PeerError);
      },
      {1});
}

}  // namespace
}  // namespace isograd::testing

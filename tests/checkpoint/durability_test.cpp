#include <isograd/checkpoint.h>
#include <sys/resource.h>

#include <csignal>
#include <thread>

#include "checkpoint/trainer.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;

void die(int /*signal*/) {
  std::raise(SIGKILL);
}

void save_step(const fs::path& path, const Trainer& trainer, const c10::IValue& extra) {
  save(path, {.model = trainer.model, .optimizer = trainer.optimizer.get(), .extra = extra});
}

/// The folder, its lock, its manifest, and one folder of parts.
std::size_t entries_of_one_checkpoint(int ranks) {
  return 4 + ranks;
}

struct CheckpointDurability : ::testing::TestWithParam<int> {
  const ScratchFolder scratch;
  const fs::path path = scratch.path() / "checkpoint";

  /// Checks that the checkpoint is that of `steps` steps, and saves the next.
  void resume(int steps) {
    run_ranks({.size = 2}, [&](const Group& world) {
      Trainer reference;
      for (int step = 0; step <= steps; ++step) {
        reference.step(step);
      }
      Trainer trainer(world, GetParam());
      ASSERT_EQ(load(path, {.model = trainer.model, .optimizer = trainer.optimizer.get()}), steps);
      trainer.step(steps);
      EXPECT_TRUE(trainer.weights().allclose(reference.weights(), 1e-9, 1e-9));
      save_step(path, trainer, steps + 1);
    });
    EXPECT_EQ(tree_of(scratch.path()).size(), entries_of_one_checkpoint(2));
  }

  /// Takes the first step or two, saving each, and has `victim` killed in the last save.
  void kill(int victim, int steps, rlim_t bytes, const c10::IValue& extra) {
    run_ranks({.size = 2, .killed = {victim}}, [&](const Group& world) {
      Trainer trainer(world, GetParam());
      trainer.step(0);
      if (steps == 2) {
        save_step(path, trainer, 1);
        trainer.step(1);
      }
      if (world.rank() == victim) {
        limit_files(bytes, die);
      }
      error_of<PeerError>([&] { save_step(path, trainer, extra); });
    });
  }
};
INSTANTIATE_TEST_SUITE_P(Level, CheckpointDurability, ::testing::Range(0, 4));

TEST_P(CheckpointDurability, KeepsTheLastCheckpointWhenARankIsKilledWritingItsPart) {
  for (const int victim : {0, 1}) {
    kill(victim, 2, 100, 2);
    resume(1);
    resume(2);
  }
}

TEST_P(CheckpointDurability, KeepsTheLastCheckpointWhenKilledWritingTheManifest) {
  kill(0, 2, 500'000, std::string(600'000, 'x'));
  EXPECT_EQ(tree_of(scratch.path()).size(), entries_of_one_checkpoint(2) + 4);
  resume(1);
}

TEST_P(CheckpointDurability, LeavesNothingAtThePathWhenTheFirstSaveIsKilled) {
  kill(0, 1, 100, 1);
  EXPECT_FALSE(fs::exists(path));
  EXPECT_FALSE(tree_of(scratch.path()).empty());
  fork_ranks({}, [&](int) { save(path, {}); });
  EXPECT_EQ(tree_of(scratch.path()).size(), entries_of_one_checkpoint(1));
}

TEST_P(CheckpointDurability, TellsAllRanksOfOneFullDiskAndGoesOn) {
  run_ranks({.size = 2}, [&](const Group& world) {
    Trainer trainer(world, GetParam());
    for (int step = 0; step < 2; ++step) {
      trainer.step(step);
      const auto before = tree_of(scratch.path());
      limit_files(world.rank() == 1 ? 100 : RLIM_INFINITY, SIG_IGN);
      const std::string message = error_of<Error>([&] { save_step(path, trainer, -1); });
      limit_files(RLIM_INFINITY, SIG_DFL);
      EXPECT_THAT(message, AllOf(HasSubstr("save failed on rank 1: Could not write"),
                                 HasSubstr("rank-00001.safetensors"), HasSubstr("too large")));
      world.barrier();
      EXPECT_EQ(tree_of(scratch.path()), before);
      save_step(path, trainer, step + 1);
    }
  });
  resume(2);
}

std::shared_ptr<torch::nn::Module> model_filled_with(std::int64_t value) {
  auto model = std::make_shared<torch::nn::Module>();
  model->register_buffer("values", at::full({1000}, value, at::kLong));
  return model;
}

void expect_whole(const fs::path& path) {
  const auto model = model_filled_with(-1);
  const std::int64_t value = load(path, {.model = model}).toInt();
  EXPECT_TRUE(model->buffers()[0].eq(value).all().item<bool>());
}

TEST(Checkpoint, IsWholeOrAbsentAfterAKillAtAnyMoment) {
  const ScratchFolder scratch;
  const fs::path path = scratch.path() / "checkpoint";
  bool saved = false;
  for (int round = 0; round < 40; ++round) {
    fork_ranks({.killed = {0}}, [&](int) {
      const std::jthread killer([&] {
        std::this_thread::sleep_for(std::chrono::microseconds(round * round * 20));
        die(0);
      });
      for (std::int64_t value = 0;; ++value) {
        save(path, {.model = model_filled_with(value), .extra = value});
      }
    });
    saved = saved || fs::exists(path);
    if (saved) {
      expect_whole(path);
    }
  }
  save(path, {});
  EXPECT_EQ(tree_of(scratch.path()).size(), entries_of_one_checkpoint(1));
}

TEST(Checkpoint, StaysWholeWhileUnrelatedProcessesSaveAndLoadIt) {
  const ScratchFolder scratch;
  constexpr int kPaths = 10;
  fork_ranks({.size = 4}, [&](int rank) {
    for (int round = 0; round < 3 * kPaths; ++round) {
      const fs::path path = scratch.path() / std::to_string(round / 3);
      save(path, {.model = model_filled_with(rank), .extra = rank});
      expect_whole(path);
    }
  });
  EXPECT_EQ(tree_of(scratch.path()).size(), kPaths * entries_of_one_checkpoint(1));
}

}  // namespace
}  // namespace isograd::testing

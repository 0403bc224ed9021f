#include <isograd/checkpoint.h>

#include <csignal>

#include "checkpoint/lock.h"
#include "checkpoint/trainer.h"
#include "support/ranks.h"
#include "support/warnings.h"

namespace isograd::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

SaveOptions contents_of(const Trainer& trainer, const c10::IValue& extra) {
  return {.model = trainer.model, .optimizer = trainer.optimizer.get(), .extra = extra};
}

/// Checks that `path` holds the model and the optimizer after `steps` steps.
void expect_steps(const std::filesystem::path& path, int steps) {
  Trainer reference;
  for (int step = 0; step <= steps; ++step) {
    reference.step(step);
  }
  Trainer loaded;
  EXPECT_EQ(load(path, {.model = loaded.model, .optimizer = loaded.optimizer.get()}), steps);
  loaded.step(steps);
  EXPECT_TRUE(loaded.weights().allclose(reference.weights(), 1e-9, 1e-9));
}

struct BackgroundSaves : ::testing::TestWithParam<int> {
  const ScratchFolder scratch;
  const std::filesystem::path path = scratch.path() / "checkpoint";
};

TEST_P(BackgroundSaves, HoldTheStateOfTheCallWhileTrainingGoesOn) {
  run_ranks({.size = 3}, [&](const Group& world) {
    Trainer trainer(world, GetParam());
    trainer.step(0);
    save(path, contents_of(trainer, 1));
    trainer.step(1);
    // A reader keeps the save from writing until the model has changed.
    std::optional reader = checkpoint::FolderLock::to_read(path, Deadline(Milliseconds::max()));
    const at::Tensor own = at::full({2}, world.rank());
    SaveOptions options = contents_of(trainer, 2);
    options.rank_state = own;
    const SaveHandle handle = save_async(path, options);
    own.fill_(-1);
    trainer.step(2);
    trainer.step(3);
    EXPECT_FALSE(handle.done());
    reader.reset();
    handle.wait();
    EXPECT_TRUE(handle.done());
    expect_steps(path, 2);
    EXPECT_TRUE(
        load_rank_states(path)[world.rank()].toTensor().eq(world.rank()).all().item<bool>());
  });
}

TEST_P(BackgroundSaves, ADiskErrorReachesAllRanksOnceAndTheJobGoesOn) {
  run_ranks({.size = 3}, [&](const Group& world) {
    Trainer trainer(world, GetParam());
    trainer.step(0);
    save_async(path, contents_of(trainer, 1)).wait();
    trainer.step(1);
    limit_files(world.rank() == 1 ? 10 : RLIM_INFINITY, SIG_IGN);
    const auto is_the_disks = AllOf(HasSubstr("failed on rank 1"), HasSubstr("File too large"));

    const SaveHandle awaited = save_async(path, contents_of(trainer, 2));
    EXPECT_THAT(error_of<Error>([&] { awaited.wait(); }), is_the_disks);

    // Only one rank hears of this one before the next save, which must still end alike on all.
    const SaveHandle forgotten = save_async(path, contents_of(trainer, 2));
    if (world.rank() == 0) {
      EXPECT_THAT(error_of<Error>([&] { forgotten.wait(); }), is_the_disks);
    }
    EXPECT_THAT(error_of<Error>([&] { save(path, contents_of(trainer, 2)); }),
                AllOf(HasSubstr("The background save to"), is_the_disks));
    limit_files(RLIM_INFINITY, SIG_IGN);
    expect_steps(path, 1);
    world.barrier();

    save_async(path, contents_of(trainer, 2));
    expect_steps(path, 2);
  });
}

TEST_P(BackgroundSaves, OutliveTheirGroupAndHoldUpTheExit) {
  run_ranks({.size = 2}, [&](const Group& world) {
    Trainer trainer(world, GetParam());
    trainer.step(0);
    save_async(path, contents_of(trainer, 1));
  });
  fork_ranks({}, [&](int) { expect_steps(path, 1); });
}

TEST_P(BackgroundSaves, AManagerKeepsTheNewestAndFindsAWholeOne) {
  run_ranks({.size = 2}, [&](const Group& world) {
    Trainer trainer(world, GetParam());
    CheckpointManager manager(path, 2);
    EXPECT_EQ(manager.latest(world), std::nullopt);
    for (int step = 0; step < 4; ++step) {
      trainer.step(step);
      manager.save(step + 1, contents_of(trainer, step + 1));
    }
    manager.wait();
    const std::set<std::filesystem::path> kept(std::filesystem::directory_iterator(path), {});
    EXPECT_THAT(kept, ElementsAre(path / "step-00000003", path / "step-00000004"));
    expect_steps(manager.latest().value(), 4);

    world.barrier();
    if (world.rank() == 0) {
      std::filesystem::resize_file(path / "step-00000004/manifest.json", 100);
    }
    const Warnings warnings;
    expect_steps(manager.latest(world).value(), 3);
    EXPECT_EQ(warnings.lines().size(), world.rank() == 0 ? 1 : 0);
  });
}

INSTANTIATE_TEST_SUITE_P(Level, BackgroundSaves, ::testing::Range(0, 4));

}  // namespace
}  // namespace isograd::testing

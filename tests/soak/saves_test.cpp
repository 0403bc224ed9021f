#include <fcntl.h>
#include <sys/inotify.h>
#include <torch/torch.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <iostream>
#include <random>
#include <thread>

#include "base/text.h"
#include "soak/training.h"

namespace isograd::testing {
namespace {

using Path = std::filesystem::path;

std::vector<Path> folders_in(const Path& folder) {
  std::vector<Path> folders(std::filesystem::directory_iterator(folder), {});
  std::erase_if(folders, [](const Path& each) { return !is_directory(each); });
  std::ranges::sort(folders);
  return folders;
}

bool is_hidden(const Path& folder) {
  return folder.filename().native().starts_with('.');
}

bool is_published(const Path& folder) {
  return !is_hidden(folder) && exists(folder / "manifest.json");
}

std::vector<Path> published_in(const Path& folder) {
  std::vector<Path> folders = folders_in(folder);
  std::erase_if(folders, std::not_fn(is_published));
  return folders;
}

/// Has the kernel kill this process at the moment when a file in `folder` is deleted.
void die_at_deletion_in(const Path& folder) {
  const int events = ::inotify_init();
  ASSERT_GE(::inotify_add_watch(events, folder.c_str(), IN_DELETE), 0);
  ::fcntl(events, F_SETOWN, ::getpid());
  ::fcntl(events, F_SETSIG, SIGKILL);
  ::fcntl(events, F_SETFL, O_ASYNC);
}

/// A sharded model whose weights all equal the number of its steps.
struct Counter {
  explicit Counter(const Group& world)
      : optimizer(model->parameters(), torch::optim::SGDOptions(1), world),
        parallel(model, optimizer, {.shard_parameters = {model.ptr()}}) {}

  static torch::nn::Linear zeros() {
    torch::nn::Linear model(torch::nn::LinearOptions(600, 600).bias(false));
    model->weight.detach().zero_();
    return model;
  }

  void step() {
    optimizer.zero_grad();
    gathered(*model, [&] { return -model(torch::ones(600)).sum(); }).backward();
    optimizer.step();
    ++steps;
  }

  torch::nn::Linear model = zeros();
  ShardedOptimizer optimizer;
  DataParallel parallel;
  std::int64_t steps = 0;
};

/// Resumes, checks the checkpoint, and then trains and saves until `arm` has killed a rank.
void resume_and_save(const Group& world, const Path& scratch, const std::function<void()>& arm) {
  const Path folder = scratch / "run";
  CheckpointManager manager(folder, 2);
  Counter counter(world);
  const auto save_next = [&] {
    counter.step();
    manager.save(counter.steps,
                 {.model = counter.model, .optimizer = &counter.optimizer, .extra = counter.steps});
  };
  if (const std::optional<Path> latest = manager.latest(world)) {
    EXPECT_EQ(latest, published_in(folder).back());
    counter.steps =
        load(*latest, {.model = counter.model, .optimizer = &counter.optimizer}).toInt();
    EXPECT_TRUE(gathered(*counter.model, [&] {
      return counter.model->weight.eq(counter.steps).all().item<bool>();
    }));
  }
  // A save that any rank has seen end must not have been lost.
  std::ifstream promises(scratch / "durable");
  for (std::int64_t step = 0; promises >> step;) {
    EXPECT_GE(counter.steps, step);
  }
  save_next();
  save_next();
  manager.wait();
  EXPECT_EQ(published_in(folder).size(), 2);
  EXPECT_EQ(folders_in(folder).size(), 2) << "A save must remove what the kill has left.";
  ASSERT_FALSE(::testing::Test::HasFailure());
  error_of<PeerError>([&] {
    world.barrier();
    arm();
    world.barrier();
    while (true) {
      save_next();
      const std::int64_t saved = counter.steps;
      counter.step();
      manager.wait();
      std::ofstream(scratch / "durable", std::ios::app) << text(saved, "\n");
    }
  });
}

TEST(Soak, KillsDuringBackgroundSavesAndDeletionsLoseNoPublishedStep) {
  const ScratchFolder scratch;
  const Path folder = scratch.path() / "run";
  const int kills = kIsLong ? 200 : 12;
  int in_saves = 0;
  int in_deletions = 0;
  // One more round checks what the last kill has left.
  for (int seed = 0; seed <= kills && !HasFailure(); ++seed) {
    SCOPED_TRACE(text("seed ", seed));
    std::mt19937 random(seed);
    const int ranks = 2 + static_cast<int>(random() % 2);
    const bool aims_at_deletion = seed % 2 == 1;
    // Rank 0 does the deleting.
    const int victim = aims_at_deletion ? 0 : static_cast<int>(random() % ranks);
    const std::chrono::microseconds delay(random() % 40'000);
    run_ranks({.size = ranks, .killed = {victim}}, [&](const Group& world) {
      resume_and_save(world, scratch.path(), [&] {
        if (world.rank() == victim && aims_at_deletion) {
          const Path oldest = published_in(folder).front();
          die_at_deletion_in(seed % 4 == 1 ? oldest : folders_in(oldest).front());
        } else if (world.rank() == victim) {
          std::thread([delay] {
            std::this_thread::sleep_for(delay);
            std::ignore = std::raise(SIGKILL);
          }).detach();
        }
      });
    });
    const std::vector<Path> left = folders_in(folder);
    in_saves += std::ranges::any_of(left, is_hidden) ? 1 : 0;
    in_deletions +=
        std::ranges::any_of(
            left, [](const Path& each) { return !is_hidden(each) && !is_published(each); })
            ? 1
            : 0;
  }
  std::cout << text(in_saves, " kills left a partial save, and ", in_deletions,
                    " a partial deletion.\n");
  EXPECT_GE(in_deletions, kills / 2);
}

}  // namespace
}  // namespace isograd::testing

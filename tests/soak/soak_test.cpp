#include <ATen/ATen.h>
#include <malloc.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <fstream>
#include <random>
#include <thread>

#include "base/text.h"
#include "soak/training.h"

namespace isograd::testing {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

enum class Blow : std::uint8_t { Kill, Stop, Pause };

/// In shared memory, on Gloo, or on two hosts.
Ranks ranks_of(int size, int transport) {
  Ranks ranks{size, {{"ISOGRAD_TRANSPORT", transport == 1 ? "gloo" : "auto"}}};
  for (int rank = 0; transport == 2 && rank < size; ++rank) {
    ranks.hosts.push_back(2 * rank / size);
  }
  return ranks;
}

/// Only the library's, since other programs and OpenMP's runtime leave files there too.
std::set<fs::path> shared_files() {
  std::set<fs::path> files(fs::directory_iterator("/dev/shm"), {});
  std::erase_if(files, [](const fs::path& file) {
    return file.string().find("isograd") == std::string::npos;
  });
  return files;
}

void suffer(const Group& world, Way way, Blow blow, int victim, std::chrono::microseconds delay) {
  const at::Tensor id = at::tensor(::getpid());
  world.broadcast(id, victim);
  const bool strikes = world.rank() == (victim + 1) % world.size();
  std::atomic<bool> is_over{!strikes};
  const auto strike = [&] {
    std::this_thread::sleep_for(delay);
    ::kill(id.item<int>(), blow == Blow::Kill ? SIGKILL : SIGSTOP);
    std::this_thread::sleep_for(blow == Blow::Pause ? 200ms : 0ms);
    is_over = blow == Blow::Pause && ::kill(id.item<int>(), SIGCONT) == 0;
  };
  std::jthread striker;
  const auto train = [&] {
    // The blow may fall while other ranks are still in here.
    world.barrier();
    striker = strikes ? std::jthread(strike) : std::jthread();
    Training training(world, way, 20'000);
    for (int left = 3; left > 0 && !::testing::Test::HasFailure();) {
      training.step();
      const at::Tensor all_over = at::tensor(is_over ? 1 : 0);
      world.all_reduce(all_over, ReduceOp::Min);
      left -= all_over.item<int>();
    }
  };
  if (blow == Blow::Pause) {
    train();
    return;
  }
  EXPECT_THAT(error_of<PeerError>(train),
              ::testing::ContainsRegex(
                  text("Rank ", victim, " on [^ ]* ", blow == Blow::Kill ? "died" : "was frozen")));
  if (strikes && blow == Blow::Stop) {
    // The others must first hear that it is frozen.
    std::this_thread::sleep_for(700ms);
    ::kill(id.item<int>(), SIGKILL);
  }
}

TEST(Soak, KillsAndStopsAtRandomMomentsGiveNoHangNoWrongResultAndNoLeftover) {
  const std::set<fs::path> files = shared_files();
  for (int seed = 0; seed < (kIsLong ? 200 : 15) && !HasFailure(); ++seed) {
    std::mt19937 random(seed);
    const auto way = static_cast<Way>(seed % kWays);
    const auto blow = static_cast<Blow>(std::max<int>(static_cast<int>(random() % 4) - 1, 0));
    const auto victim = static_cast<int>(random() % 4);
    // From the set-up of the wrapper to many steps later.
    const std::chrono::microseconds delay(random() % (2000U << (random() % 9)));
    SCOPED_TRACE(text("seed ", seed));
    Ranks ranks = ranks_of(4, seed % 3);
    ranks.environment["ISOGRAD_PEER_TIMEOUT"] = "2";
    if (blow != Blow::Pause) {
      ranks.killed = {victim};
    }
    run_ranks(ranks, [&](const Group& world) { suffer(world, way, blow, victim, delay); });
  }
  EXPECT_EQ(shared_files(), files);
}

struct Usage {
  std::int64_t heap = static_cast<std::int64_t>(::mallinfo2().uordblks);
  std::int64_t descriptors = std::distance(fs::directory_iterator("/proc/self/fd"), {});
  std::int64_t mappings = [] {
    std::ifstream maps("/proc/self/maps");
    return std::count(std::istreambuf_iterator<char>(maps), {}, '\n');
  }();
};

class Flat : public ::testing::TestWithParam<std::tuple<Way, int>> {};

TEST_P(Flat, MemoryAndDescriptorsDoNotGrow) {
  const Way way = std::get<0>(GetParam());
  const int transport = std::get<1>(GetParam());
  const int steps = kIsLong ? 100'000 : transport == 0 ? 6'000 : 3'000;
  run_ranks(ranks_of(transport == 2 ? 4 : 2, transport), [&](const Group& world) {
    ::alarm(kIsLong ? 3600 : 240);
    Training training(world, way, 16);
    std::optional<Usage> before;
    for (int step = 0; step < steps && !HasFailure(); ++step) {
      training.step();
      // By then LibTorch's record of its last 2,000 Gloo calls is full.
      if (step == 1'000) {
        before.emplace();
      }
    }
    const Usage after;
    world.barrier();
    EXPECT_EQ(after.descriptors, before.value().descriptors);
    // AddressSanitizer replaces malloc, and maps more memory as its quarantine fills.
#ifndef __SANITIZE_ADDRESS__
    // Less than the smallest block for each step.
    EXPECT_LT(after.heap - before.value().heap, std::min(30 * (steps - 1'000), 100'000));
    EXPECT_LE(after.mappings, before.value().mappings + 4);
#endif
  });
}

INSTANTIATE_TEST_SUITE_P(Soak, Flat,
                         ::testing::Values(std::tuple(Way::Plain, 0),
                                           std::tuple(Way::Overlapped, 0),
                                           std::tuple(Way::ShardedParameters, 0),
                                           std::tuple(Way::Pipeline, 0),
                                           std::tuple(Way::ShardedGradients, 2)));

}  // namespace
}  // namespace isograd::testing

// What every transport must do when ranks disagree, go, fork or exit.

#include <ATen/ATen.h>
#include <isograd/init.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "base/text.h"
#include "comm/transports.h"

namespace isograd::testing {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

class Faults : public ::testing::TestWithParam<Carrier> {
 protected:
  /// Expects `calls` to raise a mismatch with these words on every rank, and the error to stick.
  static void expect_mismatch(int size, const std::string& words,
                              const std::function<void(const Group&)>& calls) {
    run_ranks(GetParam().ranks(size), [&](const Group& world) {
      const Group other = world.split(0);
      const std::string first = error_of<MismatchError>([&] {
        calls(world);
        other.barrier();
      });
      EXPECT_THAT(first, HasSubstr(words));
      EXPECT_EQ(error_of<MismatchError>([&] { other.barrier_async().wait(); }), first);
      EXPECT_EQ(error_of<MismatchError>([&] { static_cast<void>(world.split(0)); }), first);
      EXPECT_EQ(error_of<MismatchError>([&] { world.send(at::ones({1}), world.rank() == 0); }),
                first);
    });
  }

  static Ranks with_killed(int size, int killed) {
    Ranks ranks = GetParam().ranks(size);
    ranks.killed = {killed};
    return ranks;
  }

  /// For the ranks to signal each other outside the job.
  void announce(const std::string& event) const { std::ofstream(folder_.path() / event).put('\n'); }
  void await(const std::string& event) const {
    while (fs::exists(folder_.path()) && !fs::exists(folder_.path() / event)) {
      std::this_thread::sleep_for(2ms);
    }
  }

  /// The child inherits the rank's sockets and lives until the test ends.
  void fork_idle_child() const {
    if (::fork() == 0) {
      ::alarm(60);
      await("never");
      ::_exit(0);
    }
  }

 private:
  ScratchFolder folder_;
};
INSTANTIATE_TEST_SUITE_P(, Faults, ::testing::Values(kShm, kGloo, kTwoHosts),
                         ::testing::PrintToStringParamName());

void die() {
  static_cast<void>(std::raise(SIGKILL));
}

TEST_P(Faults, DifferentArgumentsAreNamedOnEveryRank) {
  expect_mismatch(
      2, "all_reduce #2 differs between ranks: rank 0 passed 100 float32, rank 1 passed 200",
      [](const Group& world) { world.all_reduce(at::ones({100 * (world.rank() + 1)})); });
  expect_mismatch(3, "rank 0 passed 9 float32, rank 2 passed 9 bfloat16", [](const Group& world) {
    world.all_reduce_async(at::ones({9}, world.rank() == 2 ? at::kBFloat16 : at::kFloat)).wait();
  });
  expect_mismatch(2, "passed 0 float32, rank 1 passed 500000", [](const Group& world) {
    world.all_reduce(world.empty({world.rank() * 500000}));
  });
  expect_mismatch(
      2, "operation sum, rank 1 passed 1 float32 with the operation max", [](const Group& world) {
        world.all_reduce(at::ones({1}), world.rank() == 0 ? ReduceOp::Sum : ReduceOp::Max);
      });
  expect_mismatch(2, "with root 0, rank 1 passed 1 float32 with root 1",
                  [](const Group& world) { world.broadcast(at::ones({1}), world.rank()); });
}

TEST_P(Faults, DifferentCallsAreNamedOnEveryRank) {
  expect_mismatch(2, "rank 0 called barrier, rank 1 called all_reduce on 3 float32",
                  [](const Group& world) {
                    world.rank() == 0 ? world.barrier() : world.all_reduce(at::ones({3}));
                  });
  expect_mismatch(2, "rank 0 called barrier, rank 1 called split", [](const Group& world) {
    world.rank() == 0 ? world.barrier() : static_cast<void>(world.split(0));
  });
}

TEST_P(Faults, AMismatchThatOneRankSeesReachesAll) {
  expect_mismatch(3, "rank 1 sends 1 float32, rank 2 expects 2 float32", [](const Group& world) {
    const int middle = world.rank() == 2 ? 2 : 1;
    world.all_to_all(at::ones({2 + middle}), at::ones({3}), {1, middle, 1}, {1, 1, 1});
  });
  expect_mismatch(3, "rank 1 sends 4 float32, rank 2 expects 4 int32", [](const Group& world) {
    if (world.rank() > 0) {
      world.rank() == 1 ? world.send(at::ones({4}), 2) : world.recv(at::ones({4}, at::kInt), 1);
    }
  });
}

TEST_P(Faults, RanksBlockedInDifferentCallsAreAMismatch) {
  expect_mismatch(2, "rank 0 is in barrier #3; rank 1 is in all_reduce #1", [](const Group& world) {
    const Group other = world.split(0);
    world.rank() == 0 ? world.barrier() : other.all_reduce_async(at::ones({1})).wait();
  });
  expect_mismatch(3, "rank 2 is in recv from rank 0 with tag 0",
                  [](const Group& world) { world.recv(at::ones({1}), (world.rank() + 1) % 3); });
  expect_mismatch(2, "rank 0 is in barrier #2; rank 1 is in recv", [](const Group& world) {
    world.rank() == 0 ? world.barrier() : world.recv(at::ones({1}), 0);
  });
}

TEST_P(Faults, RanksThatBothSendFirstDoNotHang) {
  run_ranks(GetParam().ranks(2), [](const Group& world) {
    const at::Tensor large = at::full({1 << 20}, world.rank());
    const auto send = [&] { world.send(large, 1 - world.rank()); };
    if (world.transport() != "shm") {
      EXPECT_THAT(error_of<MismatchError>(send), HasSubstr("rank 1 is in send to rank 0"));
      return;
    }
    send();
    world.recv(large, 1 - world.rank());
    EXPECT_TRUE(large.equal(at::full({1 << 20}, 1 - world.rank())));
  });
}

TEST_P(Faults, AChainOfWaitsBehindASlowRankIsNoMismatch) {
  run_ranks(GetParam().ranks(3), [](const Group& world) {
    const at::Tensor token = at::ones({1});
    if (world.rank() == 0) {
      std::this_thread::sleep_for(500ms);
      world.recv(token, 1);
    } else if (world.rank() == 1) {
      world.send(token, 0);
      world.send(token, 2);
    } else {
      world.recv(token, 1);
    }
    world.barrier();
  });
}

TEST_P(Faults, ACallThatAnotherThreadMakesLateIsNoMismatch) {
  run_ranks(GetParam().ranks(2), [](const Group& world) {
    const Group side = world.split(0);
    side.barrier();
    if (world.rank() == 0) {
      side.barrier();
      world.barrier();
      return;
    }
    const std::jthread late([&] {
      std::this_thread::sleep_for(1s);
      side.barrier();
    });
    world.barrier();
  });
}

TEST_P(Faults, DifferentSettingsAreAMismatch) {
  const ScratchFolder folder;
  fork_ranks(GetParam().ranks(2), [&](int rank) {
    if (rank == 1) {
      ::setenv("ISOGRAD_CHUNK_BYTES", "4096", 1);  // NOLINT(concurrency-mt-unsafe)
    }
    const std::string address = text("file://", folder.path().string(), "/meeting");
    EXPECT_THAT(error_of<MismatchError>([&] { init({address, rank, 2}); }),
                HasSubstr("ISOGRAD_CHUNK_BYTES=4096"));
  });
}

TEST_P(Faults, AKilledRankIsNamed) {
  for (const int victim : {0, 2}) {
    run_ranks(with_killed(4, victim), [&](const Group& world) {
      const at::Tensor data = world.empty({200000}).zero_();
      const Work pending = world.recv_async(at::ones({1}), (world.rank() + 1) % 4);
      const std::string error = error_of<PeerError>([&] {
        for (int round = 0; round < 4; ++round) {
          const Work work = world.all_reduce_async(data);
          if (round == 2 && world.rank() == victim) {
            die();
          }
          work.wait();
        }
      });
      EXPECT_THAT(error, ContainsRegex(text("Rank ", victim, " on .* died")));
      EXPECT_EQ(error_of<PeerError>([&] { pending.wait(); }), error);
    });
  }
}

TEST_P(Faults, AKilledRankIsNamedAfterRankZeroHasLeft) {
  run_ranks(with_killed(4, 3), [&](const Group& world) {
    const Group rest = world.split(std::min(world.rank(), 1));
    if (world.rank() == 0) {
      return;
    }
    std::this_thread::sleep_for(200ms);
    const Group later = rest.split(0);
    later.barrier();
    if (world.rank() == 3) {
      await("1");
      await("2");
      die();
    }
    announce(std::to_string(world.rank()));
    EXPECT_THAT(error_of<PeerError>([&] {
                  world.rank() == 1 ? world.recv(at::ones({1}), 3) : world.recv(at::ones({1}), 1);
                }),
                ContainsRegex("Rank 3 on .* died"));
  });
}

TEST_P(Faults, AKilledRankIsNamedWhileItsChildLives) {
  for (const bool collective : {true, false}) {
    run_ranks(with_killed(2, 1), [&](const Group& world) {
      if (world.rank() == 1) {
        fork_idle_child();
        await(text("started", collective));
        die();
      }
      announce(text("started", collective));
      EXPECT_THAT(
          error_of<PeerError>([&] { collective ? world.barrier() : world.recv(at::ones({1}), 1); }),
          ContainsRegex("Rank 1 on .* died"));
    });
  }
}

TEST_P(Faults, ARankThatLeftIsNamed) {
  for (const bool collective : {true, false}) {
    run_ranks(GetParam().ranks(3), [&](const Group& world) {
      if (world.rank() != 1) {
        EXPECT_THAT(error_of<PeerError>(
                        [&] { collective ? world.barrier() : world.recv(at::ones({1}), 1); }),
                    ContainsRegex("Rank 1 on .* left"));
      }
    });
  }
}

TEST_P(Faults, ARankThatLeftIsNamedWhileItsChildLives) {
  run_ranks(GetParam().ranks(2), [&](const Group& world) {
    if (world.rank() == 1) {
      fork_idle_child();
      std::exit(0);  // NOLINT(concurrency-mt-unsafe)
    }
    EXPECT_THAT(error_of<PeerError>([&] { world.barrier(); }), ContainsRegex("Rank 1 on .* left"));
  });
}

TEST_P(Faults, ARankMayLeaveWhenItsPartIsDone) {
  run_ranks(GetParam().ranks(3), [](const Group& world) {
    const at::Tensor large = at::full({1 << 20}, world.rank() + 1.0);
    if (world.rank() == 0) {
      static_cast<void>(world.send_async(large, 1));
      return;
    }
    if (world.rank() == 1) {
      world.recv(large, 0);
      std::this_thread::sleep_for(100ms);
    }
    world.rank() == 1 ? world.send(large, 2) : world.recv(large, 1);
    EXPECT_TRUE(large.equal(at::ones({1 << 20})));
  });
}

TEST_P(Faults, AWaitEndsAtItsDeadlineOnEveryRank) {
  for (const std::string call : {"barrier #1", "recv from rank 1 with tag 0"}) {
    Ranks ranks = GetParam().ranks(2);
    ranks.environment["ISOGRAD_TIMEOUT"] = "1.5";
    run_ranks(ranks, [&](const Group& world) {
      if (world.rank() == 1) {
        await(call);
      }
      EXPECT_THAT(error_of<TimeoutError>([&] {
                    const bool receives = call.starts_with("recv");
                    receives ? world.recv(at::ones({1}), 1 - world.rank()) : world.barrier();
                    world.barrier();
                  }),
                  AllOf(HasSubstr("Rank 0 waited 1.5 s"), HasSubstr(call)));
      announce(call);
    });
  }
}

TEST_P(Faults, ExitFinishesPendingCalls) {
  for (int run = 0; run < 4; ++run) {
    run_ranks(GetParam().ranks(2), [&](const Group& world) {
      const Work work = world.all_reduce_async(at::ones({300000}));
      if (world.rank() == 1 && run % 2 == 1) {
        work.wait();
        return;
      }
      static_cast<void>(world.recv_async(at::ones({1}), 1 - world.rank()));
      std::exit(0);  // NOLINT(concurrency-mt-unsafe)
    });
  }
}

TEST_P(Faults, AForkedChildCannotUseOrHarmTheGroup) {
  const ScratchFolder folder;
  fork_ranks(GetParam().ranks(2), [&](int rank) {
    std::optional<Group> world =
        init({text("file://", folder.path().string(), "/meeting"), rank, 2});
    at::Tensor data = world->empty({20000}).fill_(1);
    for (int epoch = 0; epoch < 3; ++epoch) {
      const Work work = world->all_reduce_async(data);
      static_cast<void>(std::fflush(nullptr));
      const pid_t child = ::fork();
      if (child == 0) {
        EXPECT_THAT(error_of<UsageError>([&] { world->barrier(); }), HasSubstr("forked"));
        EXPECT_THAT(error_of<UsageError>([&] { world->send(data, 1 - rank); }),
                    HasSubstr("forked"));
        world.reset();
        data.reset();
        ::_exit(HasFailure() ? 1 : 0);
      }
      int status = -1;
      ::waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
      work.wait();
    }
    EXPECT_TRUE(data.equal(at::full({20000}, 8.0)));
    world->split(0).barrier();
  });
}

std::ptrdiff_t entries(const char* folder) {
  return std::distance(fs::directory_iterator(folder), {});
}

/// The descriptors of the heaps that this process holds.
std::vector<fs::path> heaps() {
  std::vector<fs::path> paths;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
    std::error_code ignored;
    if (fs::read_symlink(entry, ignored).string().starts_with("/memfd:isograd")) {
      paths.push_back(entry);
    }
  }
  return paths;
}

std::int64_t heap_bytes() {
  std::int64_t bytes = 0;
  for (const fs::path& heap : heaps()) {
    struct stat status{};
    EXPECT_EQ(::stat(heap.c_str(), &status), 0);
    bytes += status.st_blocks * 512;
  }
  return bytes;
}

TEST_P(Faults, GroupsThatComeAndGoLeaveNothingBehind) {
  run_ranks(GetParam().ranks(2), [](const Group& world) {
    const auto usage_after = [&](int rounds) {
      for (int round = 0; round < rounds; ++round) {
        const Group group = world.split(0);
        group.all_reduce(group.empty({50000}).zero_());
        const Work sent = group.send_async(at::ones({1}), 1 - group.rank());
        group.recv(at::ones({1}), 1 - group.rank());
        sent.wait();
      }
      // An allocation frees what both ranks have closed.
      world.barrier();
      static_cast<void>(world.empty({1}));
      world.barrier();
      const std::tuple usage(entries("/proc/self/fd"), heap_bytes());
      world.barrier();
      return usage;
    };
    const auto before = usage_after(1);
    EXPECT_EQ(heaps().size(), GetParam().transport == "shm+gloo" ? 1 : 2);
    EXPECT_EQ(usage_after(20), before);
  });
}

TEST(SharedMemory, AKilledJobLeavesNoFileAndDisturbsNoOtherJob) {
  const ScratchFolder folder;
  fork_ranks({.size = 4, .killed = {0, 1}}, [&](int process) {
    const int job = process / 2;
    const Group world = init({text("file://", folder.path().string(), "/", job), process % 2, 2});
    const at::Tensor data = world.empty({30000});
    for (int round = 0; round < (job == 0 ? 5 : 200); ++round) {
      world.all_reduce(data.fill_(job + 1));
      ASSERT_TRUE(data.equal(at::full({30000}, 2.0 * (job + 1))));
    }
    // Whatever is shared and writable has no name, and so ends with its processes.
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      if (line.find(" rw-s ") != std::string::npos && line.find("__KMP_") == std::string::npos) {
        ASSERT_THAT(line, HasSubstr("(deleted)"));
      }
    }
    if (job == 0) {
      die();
    }
  });
  EXPECT_TRUE(fs::is_empty(folder.path()));
}

TEST(SharedMemory, AllRanksFallBackTogetherWhenOneHasNoRoom) {
  run_ranks(kShm.ranks(2), [](const Group& world) {
    if (world.rank() == 1) {
      const rlimit limit{.rlim_cur = 1 << 20, .rlim_max = 1 << 20};
      ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &limit), 0);
    }
    const Group group = world.split(0);
    EXPECT_EQ(group.transport(), "gloo");
    for (const Group& each : {world, group}) {
      const at::Tensor data = each.empty({1 << 20}).fill_(1);
      each.all_reduce(data);
      EXPECT_TRUE(data.equal(at::full({1 << 20}, 2.0)));
    }
    EXPECT_THAT(error_of<PeerError>([&] {
                  world.rank() == 1 ? world.send(at::ones({1}), 0) : world.recv(at::ones({1}), 1);
                }),
                HasSubstr("ulimit -f"));
  });
}

}  // namespace
}  // namespace isograd::testing

// Ranks find each other, or say why they could not.

#include <ATen/ATen.h>
#include <isograd/init.h>
#include <netdb.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "base/environment.h"
#include "base/network.h"
#include "base/text.h"
#include "support/port.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using ::testing::AllOf;
using ::testing::HasSubstr;

void expect_working(const Group& group, int factor = 1) {
  const at::Tensor sum = at::tensor(factor * (group.rank() + 1));
  group.all_reduce(sum);
  EXPECT_EQ(sum.item<int>(), factor * group.size() * (group.size() + 1) / 2);
}

std::string contents(const fs::path& path) {
  return text(std::ifstream(path).rdbuf());
}

/// The addresses at which this process listens for TCP.
std::set<std::string> listening_addresses() {
  std::set<std::string> addresses;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
    const int socket = std::stoi(entry.path().filename());
    int listens = 0;
    socklen_t length = sizeof listens;
    ::getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length);
    sockaddr_storage storage{};
    auto* address = reinterpret_cast<sockaddr*>(&storage);
    length = sizeof storage;
    std::array<char, NI_MAXHOST> host{};
    if (listens != 0 && ::getsockname(socket, address, &length) == 0 &&
        ::getnameinfo(address, length, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) == 0) {
      addresses.insert(host.data());
    }
  }
  return addresses;
}

class Start : public ::testing::Test {
 protected:
  void await_contact() const {
    while (contents(path).find("isograd/card") == std::string::npos) {
      std::this_thread::sleep_for(2ms);
    }
  }

 public:
  const ScratchFolder folder;
  const fs::path path = folder.path() / "meeting";
  const std::string file = "file://" + path.string();
  const std::uint16_t port = reserve_port();
  const std::string tcp = text("tcp://127.0.0.1:", port);
};

TEST_F(Start, AloneIsAWorldOfOneThatListensNowhere) {
  fork_ranks({}, [](int) {
    const ScopedEnvironment environment({});
    const Group world = init();
    EXPECT_EQ(world.size(), 1);
    expect_working(world);
    EXPECT_THAT(listening_addresses(), ::testing::IsEmpty());
    EXPECT_THROW(init({.timeout = 0ms}), UsageError);
  });
}

TEST_F(Start, AJobOfOneHostListensOnLoopbackOnly) {
  for (const char* transport : {"auto", "gloo"}) {
    fork_ranks({.size = 3}, [&](int rank) {
      const ScopedEnvironment environment({{"RANK", text(rank)},
                                           {"WORLD_SIZE", "3"},
                                           {"MASTER_ADDR", "localhost"},
                                           {"MASTER_PORT", text(port)},
                                           {"ISOGRAD_TRANSPORT", transport}});
      const Group world = init({.address = rank == 0 ? "env://" : ""});
      EXPECT_EQ(world.rank(), rank);
      EXPECT_THAT(listening_addresses(), ::testing::ElementsAre(kLoopback));
      expect_working(world);
    });
  }
}

TEST_F(Start, AnAddressServesManyJobsInARow) {
  for (const std::string& address : {file, tcp}) {
    fork_ranks({.size = 2}, [&](int rank) {
      for (int round = 1; round <= 20; ++round) {
        const Group world = init({address, rank, 2});
        expect_working(world, round);
        std::this_thread::sleep_for(round % 2 == rank ? 20ms : 0ms);
      }
    });
  }
  EXPECT_FALSE(fs::exists(path));
}

TEST_F(Start, TwoMpiJobsOfOneHostKeepApart) {
  const std::string name = random_token();
  fork_ranks({.size = 4}, [&](int process) {
    const int job = process % 2;
    const ScopedEnvironment environment({{"OMPI_COMM_WORLD_RANK", text(process / 2)},
                                         {"OMPI_COMM_WORLD_SIZE", "2"},
                                         {"OMPI_COMM_WORLD_LOCAL_SIZE", "2"},
                                         {"PMIX_NAMESPACE", text(name, job)}});
    const Group world = init();
    for (int round = 0; round < (job == 0 ? 1 : 10); ++round) {
      expect_working(world, job + 1);
      std::this_thread::sleep_for(10ms);
    }
  });
}

TEST_F(Start, TheFileOfAKilledJobIsUsedAgain) {
  // The second time, the kill has cut a record short.
  for (const int missing_bytes : {0, 5}) {
    fork_ranks({.killed = {0}}, [&](int) {
      const std::jthread killer([&] {
        await_contact();
        std::this_thread::sleep_for(20ms);
        static_cast<void>(std::raise(SIGKILL));
      });
      init({file, 0, 2});
    });
    fs::resize_file(path, fs::file_size(path) - missing_bytes);
    fork_ranks({.size = 2}, [&](int rank) {
      std::this_thread::sleep_for(rank == 0 ? 100ms : 0ms);
      expect_working(init({file, rank, 2}));
    });
  }
}

TEST_F(Start, TwoJobsAtOneFileAreBothRefused) {
  fork_ranks({.size = 2}, [&](int) {
    EXPECT_THAT(error_of<MismatchError>([&] { init({file, 0, 2}); }),
                HasSubstr("Two processes claim rank 0"));
  });
}

TEST_F(Start, AForeignFileIsLeftUntouched) {
  std::ofstream(path) << "precious";
  fork_ranks({.size = 2}, [&](int rank) {
    EXPECT_THAT(error_of<UsageError>([&] { init({file, rank, 2}); }), HasSubstr(path.string()));
    EXPECT_THROW(init({"file://" + folder.path().string(), rank, 2}), UsageError);
    EXPECT_THAT(error_of<UsageError>([&] { init({file + "-not/here", rank, 2}); }),
                HasSubstr("does not exist"));
  });
  EXPECT_EQ(contents(path), "precious");
}

TEST_F(Start, ARankClaimedTwiceIsAMismatch) {
  fork_ranks({.size = 3}, [&](int process) {
    EXPECT_THAT(error_of<MismatchError>([&] { init({file, std::min(process, 1), 3}); }),
                HasSubstr("Two processes claim rank 1"));
  });
}

TEST_F(Start, DifferentWorldSizesAreAMismatch) {
  fork_ranks({.size = 2}, [&](int rank) {
    EXPECT_THAT(error_of<MismatchError>([&] { init({tcp, rank, 2 + rank}); }),
                HasSubstr("rank 0 has 2, rank 1 has 3"));
  });
}

TEST_F(Start, ARankThatNeverComesIsNamedAndTheStartCanBeTriedAgain) {
  fork_ranks({.size = 2}, [&](int rank) {
    EXPECT_THAT(error_of<TimeoutError>([&] { init({file, rank, 4, rank == 0 ? 1500ms : 60s}); }),
                AllOf(HasSubstr("ranks 2 and 3 of 4"), HasSubstr(file)));
    expect_working(init({file, rank, 2}));
  });
}

TEST_F(Start, WithoutRankZeroTheAddressIsNamed) {
  fork_ranks({}, [&](int) {
    EXPECT_THAT(error_of<TimeoutError>([&] { init({file, 1, 2, 100ms}); }), HasSubstr(file));
    EXPECT_THAT(error_of<TimeoutError>([&] { init({tcp, 1, 2, 100ms}); }),
                HasSubstr(text("127.0.0.1 port ", port)));
  });
}

TEST_F(Start, EachGroupSharesMemoryOnlyIfItCan) {
  for (const std::string& address : {std::string("tcp://10.0.0.1:29500"), file}) {
    fork_ranks({.size = 4, .hosts = {0, 0, 1, 1}}, [&](int rank) {
      const int host = 1 + (rank / 2);
      const Group world = init({address, rank, 4});
      EXPECT_THAT(listening_addresses(), ::testing::ElementsAre(text("10.0.0.", host)));
      for (const auto& [group, transport] : {std::pair{world, "shm+gloo"},
                                             {world.split(host), "shm"},
                                             {world.split(rank % 2), "gloo"}}) {
        EXPECT_EQ(group.transport(), transport);
        expect_working(group);
      }
    });
  }
}

}  // namespace
}  // namespace isograd::testing

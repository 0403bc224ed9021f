// Ranks that are frozen, cut off or late, and strangers at the control port.

#include <ATen/ATen.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "base/text.h"
#include "comm/transports.h"
#include "support/hosts.h"
#include "support/warnings.h"

namespace isograd::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::ContainsRegex;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

std::vector<int> process_ids(const Group& world) {
  const at::Tensor ids = at::empty({world.size()}, at::kInt);
  world.all_gather(ids, at::tensor(::getpid()));
  return {ids.data_ptr<int>(), ids.data_ptr<int>() + world.size()};
}

class Liveness : public ::testing::TestWithParam<Carrier> {
 protected:
  static Ranks with(const char* setting, const char* seconds) {
    Ranks ranks = GetParam().ranks(4);
    ranks.environment[setting] = seconds;
    return ranks;
  }
};

INSTANTIATE_TEST_SUITE_P(, Liveness, ::testing::Values(kShm, kGloo, kTwoHosts),
                         ::testing::PrintToStringParamName());

TEST_P(Liveness, AFrozenRankGetsAWarningAndThenAnErrorOnAllAndOnItselfWhenItWakes) {
  for (const int victim : {0, 3}) {
    run_ranks(with("ISOGRAD_PEER_TIMEOUT", "3"), [&](const Group& world) {
      const Warnings warnings;
      const std::vector<int> ids = process_ids(world);
      world.barrier();
      if (world.rank() == victim) {
        static_cast<void>(std::raise(SIGSTOP));
        error_of<PeerError>([&] {
          while (true) {
            world.all_reduce(at::ones({100000}));
          }
        });
        return;
      }
      EXPECT_THAT(error_of<PeerError>([&] { world.all_reduce(at::ones({100000})); }),
                  ContainsRegex(text("Rank ", victim, " on .* was frozen or cut off for 3 s")));
      EXPECT_THAT(warnings.lines(),
                  ElementsAre(ContainsRegex(text("heard from rank ", victim, " on .* for 1.5 s"))));
      if (world.rank() == 1) {
        std::this_thread::sleep_for(1s);
        ::kill(ids[victim], SIGCONT);
      }
    });
  }
}

TEST_P(Liveness, ALateRankIsNamedOnceWithItsLastCallAndIsNoError) {
  Ranks ranks = with("ISOGRAD_TIMEOUT", "8");
  ranks.environment["ISOGRAD_PEER_TIMEOUT"] = "3";
  run_ranks(ranks, [](const Group& world) {
    const Warnings warnings;
    world.broadcast(at::ones({1}), 0);
    if (world.rank() == 2) {
      EXPECT_FALSE(warnings.await().empty());
    }
    world.all_reduce(at::ones({1}));
    EXPECT_THAT(warnings.await(), ElementsAre(ContainsRegex(
                                      "After 4 s, all_reduce #2 still waits for rank 2 on .* its "
                                      "last call was broadcast, [4-7] s ago")));
  });
}

TEST(Stop, OfAWholeJobIsNoFault) {
  run_ranks({3, {{"ISOGRAD_PEER_TIMEOUT", "2"}}}, [](const Group& world) {
    const Warnings warnings;
    const std::vector<int> ids = process_ids(world);
    world.barrier();
    if (world.rank() == 0 && ::fork() == 0) {
      for (const int signal : {SIGSTOP, SIGCONT}) {
        std::ranges::for_each(ids, [&](int id) { ::kill(id, signal); });
        std::this_thread::sleep_for(signal == SIGSTOP ? 3s : 0s);
      }
      ::_exit(0);
    }
    std::this_thread::sleep_for(4s);
    world.barrier();
    EXPECT_TRUE(warnings.lines().empty());
  });
}

TEST(Partition, NamesARankOfTheOtherHostOnEverySide) {
  const Ranks ranks{4, {{"ISOGRAD_PEER_TIMEOUT", "3"}}, {}, {0, 0, 1, 1}};
  run_ranks(ranks, [](const Group& world) {
    const Warnings warnings;
    const at::Tensor data = at::zeros({100000});
    const std::string error = error_of<PeerError>([&] {
      for (int step = 0;; ++step) {
        world.all_reduce(data);
        if (step == 3 && world.rank() == 3) {
          Hosts::cut();
        }
      }
    });
    EXPECT_THAT(error, ContainsRegex(world.rank() < 2 ? "Rank [23] on .* cut off for 3 s"
                                                      : "Rank [01] on .* cut off for 3 s"));
    EXPECT_THAT(warnings.lines().at(0), HasSubstr("Nothing has been heard from rank"));
  });
}

TEST(FrozenHost, IsNamedOnEveryRankOfTheOtherAfterOneTimeOut) {
  const Ranks ranks{6, {{"ISOGRAD_PEER_TIMEOUT", "3"}}, {0, 1, 2, 3}, {0, 0, 0, 0, 1, 1}};
  const ScratchFolder folder;
  run_ranks(ranks, [&](const Group& world) {
    const Warnings warnings;
    const std::vector<int> ids = process_ids(world);
    world.barrier();
    if (world.rank() < 4) {
      static_cast<void>(std::raise(SIGSTOP));
    }
    EXPECT_THAT(error_of<PeerError>([&] { world.barrier(); }), HasSubstr("Rank 0 on"));
    // Each further time-out would have had its warning.
    EXPECT_LE(warnings.lines().size(), 2U);
    // The host's first rank keeps its memory open, as a program that handles the error would.
    std::filesystem::create_directory(folder.path() / text(world.rank()));
    while (!std::filesystem::exists(folder.path() / text(9 - world.rank()))) {
      std::this_thread::sleep_for(5ms);
    }
    for (int rank = 0; rank < 4 && world.rank() == 4; ++rank) {
      ::kill(ids[rank], SIGKILL);
    }
  });
}

/// Where this process listens for TCP.
std::vector<sockaddr_in> own_listeners() {
  std::vector<sockaddr_in> addresses;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int socket = std::stoi(entry.path().filename());
    int listens = 0;
    sockaddr_in address{};
    socklen_t length = sizeof listens;
    ::getsockopt(socket, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length);
    length = sizeof address;
    if (listens != 0 &&
        ::getsockname(socket, reinterpret_cast<sockaddr*>(&address), &length) == 0 &&
        address.sin_family == AF_INET) {
      addresses.push_back(address);
    }
  }
  return addresses;
}

std::string framed(const std::string& message) {
  const std::uint32_t length = htonl(message.size());
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + message;
}

TEST(ControlPort, DropsStrayInputAndPeersOfAnotherJob) {
  run_ranks({3}, [](const Group& world) {
    const std::vector<sockaddr_in> listeners = own_listeners();
    ASSERT_EQ(listeners.size(), 1U);
    const std::string failure = framed(R"({"type": "failure", "fault": 1, "message": "foreign"})");
    for (const std::string& input :
         {std::string("GET / HTTP/1.1\r\n\r\n"), std::string(1 << 20, '\xff'), framed(""),
          framed(std::string(1000, '[')), framed("7"), failure,
          framed(R"({"token": "other", "rank": 1, "size": 3, "address": "", "port": 0})") +
              failure}) {
      const Descriptor socket(::socket(AF_INET, SOCK_STREAM, 0));
      ASSERT_EQ(::connect(socket.get(), reinterpret_cast<const sockaddr*>(listeners.data()),
                          sizeof(sockaddr_in)),
                0);
      ::send(socket.get(), input.data(), input.size(), MSG_NOSIGNAL);
      char answer = 0;
      EXPECT_LE(::recv(socket.get(), &answer, 1, 0), 0);
    }
    world.split(0).barrier();
  });
}

}  // namespace
}  // namespace isograd::testing

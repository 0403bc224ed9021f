// Names and addresses as clusters have them. Each rank is on a network namespace, with a hosts file
// of its own as its only source of names.

#include <ATen/ops/ones.h>
#include <isograd/init.h>
#include <sched.h>
#include <sys/mount.h>

#include <cstdlib>
#include <fstream>
#include <thread>

#include "base/network.h"
#include "base/text.h"
#include "comm/communicator.h"
#include "job/job.h"
#include "support/ranks.h"
#include "support/warnings.h"

namespace isograd::testing {
namespace {

using ::testing::HasSubstr;

class OwnNames {
 public:
  explicit OwnNames(const std::string& entries) {
    std::ofstream(folder_.path() / "nsswitch.conf") << "hosts: files\n";
    std::ofstream(folder_.path() / "host.conf") << "multi on\n";
    add("127.0.0.1 localhost\n" + entries);
    if (::unshare(CLONE_NEWNS) != 0 || ::mount("", "/", "", MS_REC | MS_PRIVATE, nullptr) != 0) {
      std::abort();  // Going on would change the machine's own files.
    }
    for (const char* name : {"hosts", "nsswitch.conf", "host.conf"}) {
      ::mount((folder_.path() / name).c_str(), text("/etc/", name).c_str(), "", MS_BIND, nullptr);
    }
  }

  void add(const std::string& entries) const {
    std::ofstream(folder_.path() / "hosts", std::ios::app) << entries << "\n";
  }

 private:
  ScratchFolder folder_;
};

void configure_network(const std::string& commands) {
  // NOLINTNEXTLINE(bugprone-command-processor, concurrency-mt-unsafe): fixed commands.
  ASSERT_EQ(std::system(("set -e; " + commands).c_str()), 0) << commands;
}

void keep_only_ipv6(int rank) {
  configure_network(text("ip address flush dev wire scope global; ip address add fd00::", rank + 1,
                         "/64 dev wire nodad"));
}

/// Returns the address at which the other rank reaches this one.
std::string meet_and_add(const std::string& address, int rank) {
  const Group world = init({address, rank, 2, std::chrono::seconds(100)});
  const at::Tensor count = at::ones({1});
  world.all_reduce(count);
  EXPECT_EQ(count.item<float>(), 2);
  return Internals::comm(world)->job().address();
}

const Ranks kOnTwoHosts{.size = 2, .hosts = {0, 1}};

TEST(Names, ANameThatDoesNotResolveYetIsWaitedFor) {
  fork_ranks(kOnTwoHosts, [](int rank) {
    const OwnNames names("");
    const Warnings warnings;
    const std::jthread name_service([&] {
      EXPECT_THAT(warnings.await(), ::testing::ElementsAre(HasSubstr("host \"master-0.job\"")));
      names.add("10.0.0.1 master-0.job");
    });
    EXPECT_EQ(meet_and_add("tcp://master-0.job:29500", rank), text("10.0.0.", rank + 1));
  });
}

TEST(Names, AnUnknownNameIsRefusedAtTheDeadlineAndAMalformedOneAtOnce) {
  fork_ranks(kOnTwoHosts, [](int rank) {
    const OwnNames names("");
    EXPECT_THAT(
        error_of<UsageError>([&] { init({"tcp://nowhere:29500", rank, 2, Milliseconds(300)}); }),
        HasSubstr("Could not find the host \"nowhere\""));
    EXPECT_THAT(error_of<UsageError>([&] { init({"tcp://node 1:29500", rank, 2}); }),
                HasSubstr("Could not find the host \"node 1\""));
  });
}

TEST(Names, HostsWithOnlyIpv6Meet) {
  fork_ranks(kOnTwoHosts, [](int rank) {
    keep_only_ipv6(rank);
    // As on Debian, rank 0 knows its own name as a loopback address.
    const OwnNames names(rank == 0 ? "127.0.1.1 master" : "fd00::1 master");
    EXPECT_EQ(meet_and_add("tcp://master:29500", rank), text("fd00::", rank + 1));
    EXPECT_EQ(meet_and_add("tcp://[fd00::1]:29501", rank), text("fd00::", rank + 1));
  });
}

TEST(Names, OfSeveralAddressesOneThatWorksIsTaken) {
  fork_ranks(kOnTwoHosts, [](int rank) {
    if (rank == 0) {
      configure_network(
          "ip link add side type veth peer name side2; ip address add 10.9.0.1/24 dev side; ip "
          "link set side up");
    }
    // Rank 1 has no route to the first address, and nothing answers at the second.
    const OwnNames names("10.9.0.1 master\n10.0.0.9 master\n10.0.0.1 master");
    EXPECT_EQ(meet_and_add("tcp://master:29500", rank), text("10.0.0.", rank + 1));
  });
}

TEST(Names, AContainersBridgeIsTheLastChoiceOfInterface) {
  fork_ranks({.size = 1, .hosts = {0}}, [](int rank) {
    const OwnNames names("");
    keep_only_ipv6(rank);
    configure_network(
        "ip link add docker0 type veth peer name box; ip address add 172.17.0.1/16 dev docker0; ip "
        "link set docker0 up");
    EXPECT_EQ(public_address(), "fd00::1");
  });
}

TEST(Names, RankZeroSaysThatOtherHostsCannotReachItsLocalhost) {
  fork_ranks({.size = 1, .hosts = {0}}, [](int /*rank*/) {
    const OwnNames names("");
    EXPECT_THAT(
        error_of<TimeoutError>([] { init({"tcp://localhost:29500", 0, 2, Milliseconds(300)}); }),
        HasSubstr("Other hosts cannot reach it"));
  });
}

}  // namespace
}  // namespace isograd::testing

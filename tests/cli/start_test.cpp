#include <gmock/gmock.h>

#include <sstream>

#include "base/cores.h"
#include "base/network.h"
#include "base/text.h"
#include "cli/shell.h"
#include "job/store.h"

namespace isograd::cli::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::MatchesRegex;
using ::testing::UnorderedElementsAre;

/// A job whose ranks stay until the file "finish" appears.
std::string waiting_job() {
  return job(2, "echo $MASTER_PORT > port$RANK; save_pid rank$RANK; await test -e finish");
}

std::uint16_t port_of(const Shell& shell) {
  std::ignore = shell.marked("rank0");
  return std::stoi(shell.read("port0"));
}

StorePtr store_of(const Shell& shell) {
  return connect_store(kLoopback, port_of(shell), Deadline(std::chrono::minutes(1)));
}

TEST(RunStart, TellsEachRankItsPlaceWhateverItInherits) {
  Shell shell("RANK=7 WORLD_SIZE=9 MASTER_ADDR=stale KEPT=yes " +
              job(2,
                  "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR "
                  "$TORCHELASTIC_USE_AGENT_STORE $TORCHELASTIC_RESTART_COUNT $KEPT"));
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_THAT(lines(shell.read("out")), UnorderedElementsAre("[0] 0 2 0 2 127.0.0.1 True 0 yes",
                                                             "[1] 1 2 1 2 127.0.0.1 True 0 yes"));
  EXPECT_EQ(shell.read("err"), "");
}

TEST(RunStart, SharesTheCoresUnlessTheUserChose) {
  const char* print = "[ $RANK != 0 ] || echo $OMP_NUM_THREADS $PYTHONUNBUFFERED";
  Shell shell(text("unset OMP_NUM_THREADS PYTHONUNBUFFERED; ", job(1, print), "; ",
                   job(usable_cores() + 1, print), "; OMP_NUM_THREADS=5 PYTHONUNBUFFERED=0 ",
                   job(2, print)));
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_THAT(lines(shell.read("out")),
              ElementsAre(text("[0] ", usable_cores(), " 1"), "[0] 1 1", "[0] 5 0"));
}

TEST(RunStart, PassesArgumentsUntouched) {
  for (const char* options : {"-n 1", "-n1", "--ranks=1", "--grace 2 -n 1 --"}) {
    Shell shell(
        text("isograd run ", options, " printf '<%s>' -n 3 --help -- '' 'a b' '[1,2]' run"));
    EXPECT_EQ(shell.wait(), 0) << options;
    EXPECT_EQ(shell.read("out"), "[0] <-n><3><--help><--><><a b><[1,2]><run>\n") << options;
  }
}

TEST(RunStart, GivesPythonFilesToThePythonOnPath) {
  Shell shell(R"(
    printf '#!/bin/sh\necho python3 "$@"' > helpers/python3
    printf '#!/bin/sh\necho itself "$@"' > executable.py
    chmod +x helpers/python3 executable.py
    touch plain.py
    isograd run -n 1 plain.py a && isograd run -n 1 executable.py b)");
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_EQ(shell.read("out"), "[0] python3 plain.py a\n[0] itself b\n");
}

TEST(RunStart, GivesStdinToRankZeroAlone) {
  Shell shell("echo input | " +
              job(2, "[ $RANK = 1 ] || await test -e read1; cat; save_pid read$RANK"));
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_EQ(shell.read("out"), "[0] input\n");
}

TEST(RunStart, PassesOnTheCallersDescriptorsAndNoneOfItsOwn) {
  Shell shell("isograd run -n 2 sh -c 'ls -m /proc/$$/fd; true' 7< /dev/null <&-");
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_THAT(lines(shell.read("out")), UnorderedElementsAre("[0] 0, 1, 2, 7", "[1] 0, 1, 2, 7"));
}

TEST(RunStart, RefusesBadCommandsWithOneMessage) {
  struct Case {
    const char* arguments;
    int status;
    const char* message;
  };
  for (const auto& [arguments, status, message] : std::initializer_list<Case>{
           {"-n 3 ./absent", 127, "'./absent' does not exist"},
           {"-n 3 plain", 127, "no 'plain' on PATH. For the file here, write ./plain"},
           {"-n 3 ./plain", 126, "'./plain' is not an executable file"},
           {"-n 3 ./helpers", 126, "'./helpers' is not an executable file"},
           {"-n 3 ./orphan", 126, "its interpreter does not exist"},
           {"-n 3", 2, "needs a program"},
           {"true", 2, "--ranks is required"},
           {"-n 0 true", 2, "--ranks: expected a whole number from 1 to 4096, not '0'"},
           {"-n -1 true", 2, "not '-1'"},
           {"-n 1.5 true", 2, "not '1.5'"},
           {"-n ./plain", 2, "not './plain'"},
           {"-n 3 --grace nan true", 2, "--grace: expected"},
           {"-n 3 --bogus true", 2, "--bogus"}}) {
    Shell shell(
        text("touch plain; echo '#!/absent' > orphan; chmod +x orphan; isograd run ", arguments));
    EXPECT_EQ(shell.wait(), status) << arguments;
    EXPECT_THAT(lines(shell.read("err")), ElementsAre(HasSubstr(message))) << arguments;
  }
}

TEST(RunStart, ListensOnLoopbackOnly) {
  Shell shell(waiting_job());
  const std::uint16_t port = port_of(shell);
  std::vector<std::string> addresses;
  for (const auto& row : lines(shell.read("/proc/net/tcp") + shell.read("/proc/net/tcp6"))) {
    // A row is "N: ADDRESS:PORT PEER:PORT STATE …" in hexadecimal, and state 0A is "listening".
    std::string number, local, peer, state;
    std::istringstream(row) >> number >> local >> peer >> state;
    const std::size_t colon = local.find(':');
    if (state == "0A" && std::stoi(local.substr(colon + 1), nullptr, 16) == port) {
      addresses.push_back(local.substr(0, colon));
    }
  }
  EXPECT_THAT(addresses, ElementsAre("0100007F"));
  shell.touch("finish");
  EXPECT_EQ(shell.wait(), 0);
}

TEST(RunStart, TwoJobsAtOnceKeepTheirOwnStores) {
  Shell early(waiting_job());
  Shell late(waiting_job());
  EXPECT_EQ(store_of(early)->add("count", 1), 1);
  EXPECT_EQ(store_of(late)->add("count", 10), 10);

  early.touch("finish");
  EXPECT_EQ(early.wait(), 0);
  EXPECT_EQ(store_of(late)->add("count", 10), 20);
  late.touch("finish");
  EXPECT_EQ(late.wait(), 0);
}

TEST(Command, PrintsItsVersion) {
  Shell shell("isograd --version");
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_THAT(shell.read("out"), MatchesRegex("isograd [0-9]+\\.[0-9]+\\.[0-9]+\n"));
}

}  // namespace
}  // namespace isograd::cli::test

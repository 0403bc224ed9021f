#include <gmock/gmock.h>

#include <csignal>

#include "base/text.h"
#include "cli/shell.h"

namespace isograd::cli::test {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr const char* kShortGrace = "--grace 0.2";
/// Longer than the tests wait, so a job that sits it out fails its test.
constexpr const char* kEndlessGrace = "--grace 1000";

/// A rank that never ends, with a child, and an orphan in another session. All ignore the
/// signals that ask them to stop.
constexpr const char* kFamily = R"(
    trap '' INT TERM HUP
    sh -c 'save_pid child$RANK; exec sleep 300' &
    (setsid sh -c 'save_pid orphan$RANK; exec sleep 300' &)
    save_pid rank$RANK; exec sleep 300)";

std::vector<pid_t> family_of(const Shell& shell, int rank) {
  return {shell.marked(text("rank", rank)), shell.marked(text("child", rank)),
          shell.marked(text("orphan", rank))};
}

std::vector<pid_t> survivors(std::vector<pid_t> pids) {
  std::erase_if(pids, std::not_fn(is_running));
  return pids;
}

TEST(RunStop, AFailureEndsTheWholeTreeOfABlockedRank) {
  Shell shell(
      job(2, text("if [ $RANK = 1 ]; then await test -e fail; exit 3; fi", kFamily), kShortGrace));
  const auto pids = family_of(shell, 0);
  ASSERT_EQ(survivors(pids), pids);
  shell.touch("fail");
  EXPECT_EQ(shell.wait(), 3);
  EXPECT_THAT(survivors(pids), IsEmpty());
  EXPECT_THAT(
      lines(shell.read("err")),
      ElementsAre("isograd: sending SIGTERM to rank 0.", "isograd: sending SIGKILL to rank 0.",
                  "isograd: rank 1 failed first: it exited with status 3."));
}

TEST(RunStop, OthersMayPrintTheirErrorButTheFirstCounts) {
  Shell shell(job(2, R"(
    if [ $RANK = 1 ]; then save_pid victim; kill -KILL $$; fi
    await test -e victim; await test ! -e /proc/$(cat victim); echo lost a peer >&2; exit 1)",
                  kEndlessGrace));
  EXPECT_EQ(shell.wait(), 128 + SIGKILL);
  EXPECT_EQ(shell.read("err"),
            "[0] lost a peer\nisograd: rank 1 failed first: it was killed by SIGKILL.\n");
}

TEST(RunStop, FindsTheFirstFailureAmongThoseItSeesAtOnce) {
  Shell shell("exec " + job(3, R"(
    echo $PPID > parent$RANK; save_pid rank$RANK; await test -e fail$RANK; exit 1$RANK)"));
  const std::vector pids{shell.marked("rank0"), shell.marked("rank1"), shell.marked("rank2")};
  const pid_t supervisor = shell.marked("parent0");
  ::kill(supervisor, SIGSTOP);
  for (const int rank : {1, 2, 0}) {
    shell.touch(text("fail", rank));
    ASSERT_TRUE(eventually([&] { return !is_running(pids[rank]); }));
  }
  ::kill(supervisor, SIGCONT);
  EXPECT_EQ(shell.wait(), 11);
}

TEST(RunStop, ARankThatSucceedsEarlyStopsNobody) {
  Shell shell(job(2, "[ $RANK = 0 ] || { sleep 1; echo finished; }", "--grace 0"));
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_EQ(shell.read("out"), "[1] finished\n");
}

TEST(RunStop, SuccessLeavesNoProcessEither) {
  Shell shell(job(1, "setsid sh -c 'save_pid orphan; exec sleep 300' & await test -e orphan",
                  kEndlessGrace));
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_FALSE(is_running(shell.marked("orphan")));
}

TEST(RunStop, SparesChildrenFromBeforeTheJob) {
  Shell shell("sh -c 'save_pid earlier; exec sleep 300' & await test -e earlier; exec " +
              job(1, "true"));
  EXPECT_EQ(shell.wait(), 0);
  const pid_t earlier = shell.marked("earlier");
  ASSERT_TRUE(is_running(earlier));
  ::kill(earlier, SIGKILL);
}

TEST(RunStop, ASignalEndsTheWholeTreeAndThenTheLauncher) {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    Shell shell("exec " + job(2, kFamily, kShortGrace));
    const auto first = family_of(shell, 0);
    const auto second = family_of(shell, 1);
    shell.signal(signal);
    EXPECT_EQ(shell.wait(), -signal);
    EXPECT_THAT(survivors(first), IsEmpty());
    EXPECT_THAT(survivors(second), IsEmpty());
  }
}

TEST(RunStop, RanksGetTheSignalAndTimeToAct) {
  Shell shell("exec " +
              job(1, "trap 'sleep 0.3; echo saved; exit' TERM; sleep 300 & save_pid up; wait",
                  kEndlessGrace));
  std::ignore = shell.marked("up");
  shell.signal(SIGTERM);
  EXPECT_EQ(shell.wait(), -SIGTERM);
  EXPECT_THAT(shell.read("out"), HasSubstr("[0] saved\n"));
}

TEST(RunStop, ASecondControlCKillsAtOnce) {
  Shell shell(
      "exec " + job(1, "trap 'echo caught' INT; save_pid rank; while :; do sleep 0.05; done",
                    kEndlessGrace),
      Shell::Attach::Terminal);
  const pid_t rank = shell.marked("rank");
  shell.type("\x03");
  ASSERT_TRUE(shell.shows("[0] caught"));
  EXPECT_TRUE(is_running(rank));
  shell.type("\x03");
  EXPECT_EQ(shell.wait(), -SIGINT);
  EXPECT_FALSE(is_running(rank));
}

TEST(RunStop, AnIgnoredSignalStaysIgnored) {
  Shell shell("trap '' HUP USR1; exec " +
              job(1, "kill -HUP $PPID $$; kill -USR1 $PPID $$; echo finished"));
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_EQ(shell.read("out"), "[0] finished\n");
}

TEST(RunStop, AStalledReaderDoesNotPreventStopping) {
  Shell shell("mkfifo stalled; exec " + job(1, "seq 50000; save_pid rank; exec yes") +
              " 1<> stalled");
  const pid_t rank = shell.marked("rank");
  shell.signal(SIGTERM);
  EXPECT_EQ(shell.wait(), -SIGTERM);
  EXPECT_FALSE(is_running(rank));
}

TEST(RunStop, TheWholeTreeDiesWithEitherProcessOfTheLauncher) {
  for (const bool kills_the_supervisor : {false, true}) {
    Shell shell("exec " + job(2, text("echo $PPID > parent$RANK", kFamily), kEndlessGrace));
    const auto first = family_of(shell, 0);
    const auto second = family_of(shell, 1);
    const pid_t supervisor = shell.marked("parent0");
    if (kills_the_supervisor) {
      ::kill(supervisor, SIGKILL);
    } else {
      shell.signal(SIGKILL);
    }
    EXPECT_EQ(shell.wait(), kills_the_supervisor ? 128 + SIGKILL : -SIGKILL);
    EXPECT_TRUE(eventually([&] {
      return survivors(first).empty() && survivors(second).empty() && !is_running(supervisor);
    }));
  }
}

TEST(RunStop, UserSignalsReachTheProgramBehindAWrapperAndStopNobody) {
  Shell shell("exec " + job(2, R"(
    sh -c 'trap "touch one$RANK" USR1; trap "touch two$RANK" USR2; save_pid up$RANK
           until test -e one$RANK -a -e two$RANK; do sleep 0.05; done'
    echo wrapper went on)"));
  std::ignore = shell.marked("up0");
  std::ignore = shell.marked("up1");
  shell.signal(SIGUSR1);
  shell.signal(SIGUSR2);
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_THAT(lines(shell.read("out")),
              ::testing::UnorderedElementsAre("[0] wrapper went on", "[1] wrapper went on"));
}

TEST(RunStop, AUserSignalThatNothingHandlesEndsTheRank) {
  Shell shell("exec " + job(1, "save_pid up; exec sleep 300"));
  std::ignore = shell.marked("up");
  shell.signal(SIGUSR1);
  EXPECT_EQ(shell.wait(), 128 + SIGUSR1);
  EXPECT_THAT(shell.read("err"), HasSubstr("rank 0 failed first: it was killed by SIGUSR1"));
}

}  // namespace
}  // namespace isograd::cli::test

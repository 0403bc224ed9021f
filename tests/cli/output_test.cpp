#include <gmock/gmock.h>

#include <array>

#include "base/text.h"
#include "cli/shell.h"

namespace isograd::cli::test {
namespace {

using ::testing::HasSubstr;
using ::testing::UnorderedElementsAre;

TEST(RunOutput, KeepsTheStreamsApartAndEndsTheLastLines) {
  Shell shell(job(2, "printf out$RANK; printf err$RANK >&2; ! test -t 1"));
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_THAT(lines(shell.read("out")), UnorderedElementsAre("[0] out0", "[1] out1"));
  EXPECT_THAT(lines(shell.read("err")), UnorderedElementsAre("[0] err0", "[1] err1"));
}

TEST(RunOutput, KeepsARanksOrderWhenTheStreamsAreOne) {
  Shell shell(job(1, "echo a; echo b >&2; echo c; echo d >&2") + " 2>&1");
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_EQ(shell.read("out"), "[0] a\n[0] b\n[0] c\n[0] d\n");
}

TEST(RunOutput, HoldsAnUnfinishedLineWhileOthersPrint) {
  Shell shell(job(2, R"(
    if [ $RANK = 0 ]; then printf first; save_pid begun; await grep -q whole out; echo second
    else await test -e begun; echo whole; fi)"));
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_EQ(shell.read("out"), "[1] whole\n[0] firstsecond\n");
}

TEST(RunOutput, LosesNothingOfAFloodIntoASlowReader) {
  constexpr int kLines = 200'000;
  Shell shell(job(3, text("seq ", kLines)) + " | (sleep 1; cat)");
  EXPECT_EQ(shell.wait(), 0);
  std::array<int, 3> counts{};
  for (const std::string& line : lines(shell.read("out"))) {
    const int rank = line.at(1) - '0';
    ASSERT_EQ(line, text('[', rank, "] ", ++counts.at(rank)));
  }
  EXPECT_THAT(counts, ::testing::Each(kLines));
}

TEST(RunOutput, PassesALineLongerThanItsBuffers) {
  Shell shell(job(1, "head -c 3000000 /dev/zero"));
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_TRUE(shell.read("out") == "[0] " + std::string(3'000'000, '\0') + '\n');
}

TEST(RunOutput, TheJobOutlivesAClosedPipe) {
  Shell shell("{ " + job(1, "seq 500000 && echo finished >&2") + "; echo $? >&2; } | head -n 1");
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_EQ(shell.read("out"), "[0] 1\n");
  EXPECT_EQ(shell.read("err"), "[0] finished\n0\n");
}

TEST(RunOutput, SaysOnceThatItCannotWrite) {
  Shell shell(job(2, "seq 100000") + " > /dev/full");
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_THAT(lines(shell.read("err")), ::testing::ElementsAre(HasSubstr("No space left")));
}

TEST(RunOutput, AProgressBarIsLiveOnATerminal) {
  Shell shell(job(1, R"(test -t 1 && test -t 2 && printf '\r1%%' && await test -e next &&
                        printf '\r2%%\n')"),
              Shell::Attach::Terminal);
  ASSERT_TRUE(shell.shows("\r[0] 1%"));
  shell.touch("next");
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_EQ(shell.screen(), "\r[0] 1%\r[0] 2%\r\n");
}

TEST(RunOutput, RanksSeeTheTerminalsWidthLessTheLabel) {
  Shell shell(job(1, "until test -e finish; do stty size <&1; sleep 0.05; done"),
              Shell::Attach::Terminal);
  ASSERT_TRUE(shell.shows("[0] 24 76"));
  shell.resize(120);
  ASSERT_TRUE(shell.shows("[0] 24 116"));
  shell.touch("finish");
  EXPECT_EQ(shell.wait(), 0);
}

TEST(RunOutput, RankZeroCanPromptAtTheTerminal) {
  Shell shell(job(1, "printf 'name? '; read name; echo hello $name"), Shell::Attach::Terminal);
  ASSERT_TRUE(shell.shows("[0] name? "));
  shell.type("you\n");
  EXPECT_EQ(shell.wait(), 0);
  EXPECT_THAT(shell.screen(), HasSubstr("hello you"));
}

}  // namespace
}  // namespace isograd::cli::test

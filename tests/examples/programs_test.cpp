// Runs the examples as a user does, under each launcher.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <ostream>
#include <regex>
#include <sstream>
#include <string>
#include <system_error>
#include <vector>

#include "support/ranks.h"

namespace {

using testing::Each;
using testing::HasSubstr;
using testing::Not;

struct Outcome {
  int status = 0;
  /// Standard output and standard error.
  std::string output;
};

/// Runs a command with the built programs first on PATH.
Outcome shell(const std::string& command) {
  const std::string line = "PATH='" PROGRAM_FOLDER "':$PATH; " + command + " </dev/null 2>&1";
  // NOLINTNEXTLINE(bugprone-command-processor): the command lines are what is under test.
  std::FILE* pipe = ::popen(line.c_str(), "r");
  if (pipe == nullptr) {
    throw std::system_error(errno, std::generic_category(), command);
  }
  Outcome outcome;
  for (int byte = std::fgetc(pipe); byte != EOF; byte = std::fgetc(pipe)) {
    outcome.output += static_cast<char>(byte);
  }
  const int status = ::pclose(pipe);
  outcome.status = WIFEXITED(status) ? WEXITSTATUS(status) : -1;
  return outcome;
}

/// The first `count` numbers that follow the word "loss". Generated text may hold more.
std::vector<double> losses(const std::string& output, std::size_t count) {
  std::vector<double> values;
  std::istringstream words(output);
  for (std::string word; values.size() < count && words >> word;) {
    if (double value = 0; word == "loss" && words >> value) {
      values.push_back(value);
    }
  }
  return values;
}

struct Launcher {
  std::string name;
  std::string program;
  std::string arguments;
  int ranks;
};

void PrintTo(const Launcher& launcher, std::ostream* stream) {
  *stream << launcher.name;
}

class Examples : public testing::TestWithParam<Launcher> {
 protected:
  void SetUp() override {
    const std::string& program = GetParam().program;
    if (program != "isograd" && shell("command -v " + program).status != 0) {
      GTEST_SKIP() << program << " is not on PATH";
    }
  }

  static Outcome launch(const std::string& example) {
    return shell(GetParam().program + ' ' + GetParam().arguments + ' ' + example);
  }

  static std::string ranks() { return std::to_string(GetParam().ranks); }
};

TEST(ElasticGpt, OutlivesRankZeroWithTheBitsOfOneProcess) {
  const Outcome outcome = shell(
      "isograd run -n 3 --max-restarts 1 gpt --elastic --shard 3 --steps 12 --batch 6 --width 32");
  EXPECT_EQ(outcome.status, 0) << outcome.output;
  EXPECT_THAT(outcome.output, HasSubstr("died. 2 ranks go on at step 3"));
  EXPECT_THAT(outcome.output, HasSubstr("Final weights against one process: bit-identical"));
}

TEST_P(Examples, QuickstartLearns) {
  const auto [status, output] = launch("quickstart");
  SCOPED_TRACE(output);
  ASSERT_EQ(status, 0);
  EXPECT_THAT(output, HasSubstr("of " + ranks() + "-rank training"));
  const std::vector<double> loss = losses(output, 6);
  ASSERT_EQ(loss.size(), 6);
  EXPECT_LT(loss.back(), loss.front() / 10);
}

TEST_P(Examples, GptLearnsWithTheGradientsOfOneProcess) {
  // Eight sequences give three ranks unequal shares.
  const auto [status, output] = launch("gpt --steps 40 --batch 8 --width 32 --sample 50");
  SCOPED_TRACE(output);
  ASSERT_EQ(status, 0);
  EXPECT_THAT(output, HasSubstr("Gradients of " + ranks() + " rank"));
  EXPECT_THAT(output, HasSubstr("against one process: bit-identical"));
  EXPECT_THAT(output, Not(HasSubstr("\r"))) << "A pipe should get plain lines.";
  const std::vector<double> loss = losses(output, 11);
  ASSERT_EQ(loss.size(), 11);
  EXPECT_LT(loss.back(), loss.front() - 1);
}

INSTANTIATE_TEST_SUITE_P(
    Launchers, Examples,
    testing::Values(Launcher{"Alone", "env", "", 1},
                    Launcher{"IsogradRun", "isograd", "run -n 3", 3},
                    Launcher{"Torchrun", "torchrun",
                             "--standalone --local-addr 127.0.0.1 --nproc-per-node 3 --no-python",
                             3},
                    Launcher{"Mpirun", "mpirun",
                             "--allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo "
                             "--mca btl self,vader -n 3",
                             3}),
    testing::PrintToStringParamName());

/// The loss on each line of progress, by step.
std::map<int, double> curve(const std::string& output) {
  static const std::regex line(R"(step +(\d+)/\d+ +loss +([\d.]+))");
  std::map<int, double> losses;
  for (std::sregex_iterator match(output.begin(), output.end(), line), end; match != end; ++match) {
    losses[std::stoi((*match)[1])] = std::stod((*match)[2]);
  }
  return losses;
}

TEST(GptCheckpoints, AKilledRunGoesOnAlongItsCurveInOtherLayouts) {
  const isograd::testing::ScratchFolder folder;
  const std::string gpt = " gpt --steps 200 --batch 6 --width 48 --context 16 --sample 0 ";
  const std::map<int, double> expected = curve(shell("isograd run -n 1" + gpt).output);
  ASSERT_EQ(expected.size(), 11);

  const std::string saving =
      gpt + "--checkpoint-every 20 --checkpoint '" + (folder.path() / "checkpoint").string() + "' ";
  const std::string log = "'" + (folder.path() / "log").string() + "'";
  const auto killed_after = [&](const std::string& command, const std::string& step) {
    return shell("{ " + command + " >" + log + " 2>&1 & while kill -0 $! && ! grep -qs '" + step +
                 "/200' " + log + "; do sleep 0.01; done; kill -9 $!; wait $!; cat " + log + "; }");
  };
  const std::string first = killed_after("isograd run -n 2" + saving + "--shard", " 20").output;
  std::filesystem::remove(folder.path() / "log");
  const std::string second = killed_after("isograd run -n 3" + saving + "--shard 3", " 80").output;
  std::filesystem::remove(folder.path() / "log");
  const std::string third =
      killed_after("isograd run -n 4" + saving + "--shard 3 --tensor 2", "140").output;
  const auto [status, last] = shell("isograd run -n 4" + saving + "--shard 1 --stages 2");
  SCOPED_TRACE(first + second + third + last);
  ASSERT_EQ(status, 0);
  EXPECT_THAT((std::vector{second, third, last}), Each(HasSubstr("Resuming after step")));
  EXPECT_TRUE(curve(third).contains(140));
  EXPECT_TRUE(curve(last).contains(200));
  for (const auto& [step, loss] : curve(first + second + third + last)) {
    EXPECT_NEAR(loss, expected.at(step), 0.005) << "step " << step;
  }
}

TEST(GptShardsAndStages, TheGradientNormIsThatOfOneProcess) {
  for (const std::string option : {"--shard 3", "--stages 3"}) {
    const auto [status, output] = shell("isograd run -n 3 gpt --steps 5 --sample 10 " + option);
    EXPECT_EQ(status, 0);
    EXPECT_THAT(output, HasSubstr("norm of 3 ranks against one process: equal within rounding"));
  }
}

TEST(GptTensor, SplitLayersStartAndLearnAsThoseOfOneProcess) {
  const std::string gpt = " gpt --steps 5 --width 32 --context 16 --sample 10 ";
  const std::map<int, double> expected = curve(shell("isograd run -n 1" + gpt).output);
  ASSERT_EQ(expected.size(), 5);
  // Three ranks divide neither the width nor the vocabulary.
  for (const std::string& command :
       {"isograd run -n 3" + gpt + "--tensor 3",
        "isograd run -n 8" + gpt + "--tensor 2 --stages 2 --shard 3"}) {
    const auto [status, output] = shell(command);
    SCOPED_TRACE(output);
    ASSERT_EQ(status, 0);
    EXPECT_THAT(output, HasSubstr("ranks against one process: equal within rounding"));
    const std::map<int, double> actual = curve(output);
    for (const auto& [step, loss] : expected) {
      EXPECT_NEAR(actual.at(step), loss, 0.002) << "step " << step;
    }
  }
}

void expect_refusal(const std::string& command, const std::string& reason) {
  const auto [status, output] = shell(command);
  EXPECT_GT(status, 0) << command;
  EXPECT_THAT(output, HasSubstr(reason)) << command;
}

TEST(GptInput, UnusableTextIsRefusedWithTheReason) {
  const std::string empty = testing::TempDir() + "gpt-empty-" + std::to_string(::getpid());
  std::ofstream(empty).close();
  expect_refusal("gpt --text '" + empty + "'", "it is empty");
  std::filesystem::remove(empty);
  expect_refusal("gpt --text '" + empty + "'", "No such file");
  expect_refusal("gpt --text '" SOURCE_FOLDER "'", "it is a directory");
  expect_refusal("gpt --text /dev/null", "must be a regular file");
  expect_refusal("gpt --text '" SOURCE_FOLDER "/LICENSE' --context 100000", "too short");
}

TEST(GptInput, ImpossibleOptionsAreRefused) {
  expect_refusal("gpt --steps 0", "--steps");
  expect_refusal("gpt --shard 4", "--shard");
  expect_refusal("gpt --tensor 2", "must divide the number of ranks, which is 1");
  expect_refusal("gpt --tensor 9 --width 8", "must not exceed --width 8");
  expect_refusal("gpt --width 30 --heads 4", "must be a multiple of --heads");
  expect_refusal("isograd run -n 2 gpt --batch 1", "cannot be shared among 2 ranks");
}

}  // namespace

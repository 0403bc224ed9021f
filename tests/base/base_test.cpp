#include <array>
#include <numeric>
#include <thread>

#include "base/environment.h"
#include "base/network.h"
#include "base/process.h"
#include "base/quiet_pipes.h"
#include "base/settings.h"
#include "base/text.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

using ::testing::HasSubstr;

Settings settings_in(const Variables& variables) {
  const ScopedEnvironment environment(variables);
  return Settings::from_environment();
}

TEST(Text, IgnoresALocaleThatGroupsDigits) {
  struct Grouping : std::numpunct<char> {
    [[nodiscard]] std::string do_grouping() const override { return "\3"; }
  };
  const std::locale before = std::locale::global(std::locale(std::locale::classic(), new Grouping));
  EXPECT_EQ(text("port ", 41234), "port 41234");
  EXPECT_THAT(random_token(), ::testing::MatchesRegex("[0-9a-f]{32}"));
  std::locale::global(before);
}

TEST(Settings, AreReadWithoutWhiteSpaceAndEmptyMeansUnset) {
  const Settings given = settings_in({{"ISOGRAD_TRANSPORT", " gloo\n"},
                                      {"ISOGRAD_TIMEOUT", "0.25"},
                                      {"ISOGRAD_CHUNK_BYTES", "64"}});
  EXPECT_EQ(given.transport, TransportChoice::Gloo);
  EXPECT_EQ(given.timeout, Milliseconds(250));
  EXPECT_EQ(given.chunk_bytes, 64);

  const Settings defaults = settings_in({{"ISOGRAD_TRANSPORT", ""}, {"ISOGRAD_TIMEOUT", " "}});
  EXPECT_EQ(defaults.transport, TransportChoice::Automatic);
  EXPECT_EQ(defaults.timeout, std::chrono::minutes(30));
}

TEST(Settings, AMalformedOneIsNamedWithItsValue) {
  const std::map<std::string, std::vector<std::string>> mistakes{
      {"ISOGRAD_TRANSPORT", {"nccl", "GLOO"}},
      {"ISOGRAD_TIMEOUT", {"0", "-1", "10s", "nan", "inf"}},
      {"ISOGRAD_CHUNK_BYTES", {"63", "1e6", "99999999999999999999"}}};
  for (const auto& [name, values] : mistakes) {
    for (const std::string& value : values) {
      const Variables variables{{name, value}};
      EXPECT_THAT(error_of<UsageError>([&] { settings_in(variables); }),
                  HasSubstr(text(name, " is \"", value, "\"")));
    }
  }
}

TEST(Text, ListsOfRanksReadAsEnglishAndStayShort) {
  std::vector<int> ranks(98);
  std::iota(ranks.begin(), ranks.end(), 1);
  EXPECT_EQ(rank_list(std::span(ranks).first(1)), "rank 1");
  EXPECT_EQ(rank_list(std::span(ranks).first(3)), "ranks 1, 2 and 3");
  EXPECT_EQ(rank_list(ranks), "ranks 1, 2, 3, 4, 5, 6, 7, 8 and 90 more");
}

TEST(Deadline, NeitherOverflowsNorReadsAsNoLimit) {
  EXPECT_FALSE(Deadline(Milliseconds::max()).passed());
  EXPECT_TRUE(Deadline(Milliseconds(0)).passed());
  EXPECT_EQ(Deadline(Milliseconds(0)).remaining(), Milliseconds(1));
}

TEST(Network, ATakenPortIsNamed) {
  const Listener taken = listen_on(kLoopback, 0);
  EXPECT_THAT(error_of<UsageError>([&] { listen_on(kLoopback, taken.port); }),
              HasSubstr(text("127.0.0.1 port ", taken.port)));
}

TEST(QuietPipes, TurnTheSignalIntoAnErrorAndPutItBack) {
  fork_ranks({}, [](int) {
    static_cast<void>(std::signal(SIGPIPE, SIG_DFL));
    std::array<int, 2> ends{};
    ASSERT_EQ(::pipe(ends.data()), 0);
    ::close(ends[0]);
    const auto write = [&] { EXPECT_EQ(::write(ends[1], "x", 1), -1); };
    {
      const QuietPipes quiet;
      write();
      std::thread(write).join();
    }
    EXPECT_EXIT(write(), ::testing::KilledBySignal(SIGPIPE), "");
  });
}

TEST(Process, ExitActionsRunOnceLatestFirstAndNotInAChild) {
  std::string order;
  const Origin origin;
  const AtExit first([&] { order += '1'; });
  {
    const AtExit cancelled([&] { order += 'x'; });
  }
  const AtExit second([&] { order += '2'; });
  fork_ranks({}, [&](int) {
    AtExit::run_all();
    EXPECT_EQ(order, "");
    EXPECT_FALSE(origin.is_this_process());
  });
  AtExit::run_all();
  AtExit::run_all();
  EXPECT_EQ(order, "21");
  EXPECT_TRUE(origin.is_this_process());
}

}  // namespace
}  // namespace isograd::testing

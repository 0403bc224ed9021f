#include "job/monitor.h"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <chrono>
#include <future>
#include <memory>
#include <numeric>
#include <string>
#include <thread>

#include "base/network.h"
#include "job/heartbeat.h"
#include "job/links.h"

namespace isograd::testing {
namespace {

using namespace std::chrono_literals;

TEST(Monitor, ARankThatArrivesDuringTheGoodbyeHearsIt) {
  auto coordinator = std::make_unique<Monitor>(0, 3, "token", kLoopback);
  const Endpoint endpoint = coordinator->endpoint();

  // Rank 1 asks for more than its socket holds and stops reading, which draws the goodbye out.
  Links deaf(kLoopback, {.message = [](LinkId, const std::string&) {}, .lost = [](LinkId) {}});
  deaf.post([&] {
    const LinkId link = deaf.dial(endpoint.address, endpoint.port);
    deaf.send(link, R"({"token": "token", "rank": 1, "size": 3, "address": "", "port": 0})");
    deaf.send(link, R"({"type": "offer", "key": "ballast", "place": 1, "count": 2, "value": ""})");
  });
  deaf.flush(60s);
  deaf.stop();
  ASSERT_EQ(coordinator->exchange("ballast", {0, 1}, std::string(16U << 20, 'x')).wait_for(120s),
            std::future_status::ready);

  Monitor late(2, 3, "token", kLoopback);
  std::thread leaving([&] { coordinator.reset(); });
  std::this_thread::sleep_for(300ms);
  late.attach(endpoint);
  leaving.join();

  const Deadline deadline(60s);
  while (late.status().presence(0) == Presence::Here && !deadline.passed()) {
    std::this_thread::sleep_for(1ms);
  }
  EXPECT_EQ(late.status().presence(0), Presence::Left);
}

/// The most bytes that one rank's monitor sends and receives in a job that sets up a group, waits
/// in a slow call, and ends. The monitors are threads of this process.
std::uint64_t largest_traffic(int size) {
  std::vector<std::unique_ptr<Monitor>> monitors;
  for (int rank = 0; rank < size; ++rank) {
    monitors.push_back(std::make_unique<Monitor>(rank, size, "token", kLoopback));
    EXPECT_TRUE(rank == 0 || monitors.back()->attach(monitors[0]->endpoint()).get());
  }
  std::vector<int> everyone(size);
  std::iota(everyone.begin(), everyone.end(), 0);
  std::vector<std::future<std::vector<std::string>>> exchanges;
  std::vector<std::string> introductions;
  for (int rank = 0; rank < size; ++rank) {
    introductions.push_back(std::string(100, 'x').replace(0, 4, std::to_string(1000 + rank)));
    exchanges.push_back(monitors[rank]->exchange("introductions", everyone, introductions.back()));
  }
  for (int rank = 0; rank < size; ++rank) {
    EXPECT_TRUE(exchanges[rank].get() == introductions);
    monitors[rank]->report(BlockedThread{{.call = "barrier", .comm = "world", .ranks = everyone}});
    monitors[rank]->report(std::nullopt);
  }
  std::vector<std::jthread> leaving;
  leaving.reserve(size);
  for (int rank = size - 1; rank >= 0; --rank) {
    leaving.emplace_back([&, rank] { monitors[rank]->leave(); });
  }
  leaving.clear();
  std::uint64_t largest = 0;
  for (const auto& monitor : monitors) {
    largest = std::max(largest, monitor->traffic());
  }
  return largest;
}

TEST(Monitor, NoRanksTrafficGrowsWithTheSquareOfTheWorld) {
  rlimit files{};
  ::getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  if (::setrlimit(RLIMIT_NOFILE, &files) != 0 || files.rlim_cur < 10'000) {
    GTEST_SKIP() << "This needs 10,000 descriptors.";
  }
  const std::uint64_t small = largest_traffic(128);
  const std::uint64_t large = largest_traffic(1024);
  RecordProperty("bytes_at_1024_ranks", std::to_string(large));
  // Eight times the ranks would give 64 times the traffic.
  EXPECT_LT(large, 24 * small) << large << " and " << small;
}

TEST(Heartbeat, WarnsAfterTenSecondsAndGivesUpAtTheLimit) {
  Heartbeat heartbeat(60s);
  std::vector<int> quiet_at;
  std::vector<int> lost_at;
  for (int second = 0; second < 100; ++second) {
    heartbeat.hear(1);
    const Heartbeat::Findings findings = heartbeat.beat(std::vector{1, 2});
    quiet_at.insert(quiet_at.end(), findings.quiet.size(), second);
    lost_at.insert(lost_at.end(), findings.lost.size(), second);
  }
  EXPECT_EQ(heartbeat.period(), 1s);
  EXPECT_EQ(quiet_at, std::vector{10});
  EXPECT_EQ(lost_at, std::vector{60});
}

}  // namespace
}  // namespace isograd::testing

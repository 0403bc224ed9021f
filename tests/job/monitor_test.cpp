#include "job/monitor.h"

#include <gtest/gtest.h>

#include <chrono>
#include <future>
#include <memory>
#include <string>
#include <thread>

#include "base/network.h"
#include "job/links.h"

namespace isograd::testing {
namespace {

using namespace std::chrono_literals;

TEST(Monitor, ARankThatArrivesDuringTheGoodbyeHearsIt) {
  auto hub = std::make_unique<Monitor>(0, 3, "token", kLoopback);
  const Endpoint endpoint = hub->endpoint();

  // Rank 1 asks for more than its socket holds and stops reading, which draws the goodbye out.
  Links deaf(kLoopback, {.message = [](LinkId, const std::string&) {}, .lost = [](LinkId) {}});
  deaf.post([&] {
    const LinkId link = deaf.dial(endpoint.address, endpoint.port);
    deaf.send(link, R"({"token": "token", "rank": 1, "size": 3})");
    deaf.send(link, R"({"type": "offer", "key": "ballast", "members": [0, 1], "value": ""})");
  });
  deaf.flush(60s);
  deaf.stop();
  ASSERT_EQ(hub->exchange("ballast", {0, 1}, std::string(16U << 20, 'x')).wait_for(120s),
            std::future_status::ready);

  Monitor late(2, 3, "token", kLoopback);
  std::thread leaving([&] { hub.reset(); });
  std::this_thread::sleep_for(300ms);
  late.attach(endpoint);
  leaving.join();

  const Deadline deadline(60s);
  while (late.status().presence(0) == Presence::Here && !deadline.passed()) {
    std::this_thread::sleep_for(1ms);
  }
  EXPECT_EQ(late.status().presence(0), Presence::Left);
}

}  // namespace
}  // namespace isograd::testing

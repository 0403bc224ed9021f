#pragma once

// The stream tests are linked twice: with the simulated device's rig, and with CUDA's.

#include <c10/core/Stream.h>

#include <functional>
#include <ostream>
#include <set>
#include <string>
#include <vector>

#include "device/streams.h"
#include "support/ranks.h"

namespace isograd::testing {

/// A way for a device's tensors to travel.
struct Route {
  enum class Over : std::uint8_t { Device, SharedMemory, Gloo };

  std::string name;
  int ranks = 1;
  /// On the routes through the host, all ranks share one device.
  Over over = Over::Device;

  friend std::ostream& operator<<(std::ostream& out, const Route& route) {
    return out << route.name;
  }
};

namespace rig {

std::vector<Route> routes();
/// Why this machine cannot run the route, or nothing if it can.
std::string obstacle(const Route& route);
/// For a rank that has just started: makes its device the current one.
c10::Device set_up(const Route& route, const Group& world);
/// From now on, each allocation waits for all streams, and one collective runs at a time.
void impose_hardships();
/// Holds the stream's later work back until all work that does not wait for it has run.
void hold(c10::Stream stream);
/// Holds it back for a moment, for a test in which this host may wait for another rank's device.
void delay(c10::Stream stream);

}  // namespace rig

/// From now on, the library's calls for `safeguard` do nothing in this process. A race test's twin
/// uses it to show that the test would notice.
void omit_for_test(Safeguard safeguard);

/// One rank of a test.
struct Rank {
  Group world;
  c10::Device device;

  [[nodiscard]] c10::Stream new_stream() const;
  void synchronize() const;
  /// Takes the memory that is free on `stream`, and writes NaN to it.
  void scribble(c10::Stream stream) const;
};

/// Runs `body` on the route's ranks.
void run_on(const Route& route, const std::function<void(const Rank&)>& body,
            const std::set<int>& killed = {});

class OnEveryRoute : public ::testing::TestWithParam<Route> {
 protected:
  void SetUp() override;
  static void run(const std::function<void(const Rank&)>& body, const std::set<int>& killed = {});
};

class BetweenRanks : public OnEveryRoute {};
/// The routes on which the host need not wait for the device.
class OnTheDevice : public OnEveryRoute {};
class BetweenDevices : public OnEveryRoute {};

}  // namespace isograd::testing

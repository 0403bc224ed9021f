#include "device/rig.h"

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/full.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <limits>

namespace isograd::testing {
namespace {

auto routes_with(int fewest_ranks, bool on_device_only) {
  std::vector<Route> routes = rig::routes();
  std::erase_if(routes, [&](const Route& route) {
    return route.ranks < fewest_ranks || (on_device_only && route.over != Route::Over::Device);
  });
  return ::testing::ValuesIn(routes);
}

const ::testing::PrintToStringParamName kName;

}  // namespace

c10::Stream Rank::new_stream() const {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, false);
}

void Rank::synchronize() const {
  at::accelerator::synchronizeDevice(device.index());
}

void Rank::scribble(c10::Stream stream) const {
  const c10::StreamGuard guard(stream);
  std::vector<at::Tensor> taken(64);
  for (at::Tensor& tensor : taken) {
    tensor = at::full({16}, std::numeric_limits<float>::quiet_NaN(), at::device(device));
  }
}

void OnEveryRoute::SetUp() {
  if (const std::string obstacle = rig::obstacle(GetParam()); !obstacle.empty()) {
    GTEST_SKIP() << obstacle;
  }
}

void OnEveryRoute::run(const std::function<void(const Rank&)>& body, const std::set<int>& killed) {
  run_on(GetParam(), body, killed);
}

void run_on(const Route& route, const std::function<void(const Rank&)>& body,
            const std::set<int>& killed) {
  const char* transport = route.over == Route::Over::Gloo ? "gloo" : "auto";
  run_ranks({route.ranks, {{"ISOGRAD_TRANSPORT", transport}}, killed},
            [&](const Group& world) { body({world, rig::set_up(route, world)}); });
}

INSTANTIATE_TEST_SUITE_P(, OnEveryRoute, routes_with(1, false), kName);
INSTANTIATE_TEST_SUITE_P(, BetweenRanks, routes_with(2, false), kName);
INSTANTIATE_TEST_SUITE_P(, OnTheDevice, routes_with(1, true), kName);
INSTANTIATE_TEST_SUITE_P(, BetweenDevices, routes_with(2, true), kName);

}  // namespace isograd::testing

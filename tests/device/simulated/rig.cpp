#include "device/rig.h"

#include <isograd/init.h>

#include <cstdlib>

#include "device/simulated/scheduler.h"

namespace isograd::testing::rig {

std::vector<Route> routes() {
  return {{"OneRank", 1, Route::Over::Device},
          {"ThreeDevices", 3, Route::Over::Device},
          {"OneDeviceOverSharedMemory", 3, Route::Over::SharedMemory},
          {"OneDeviceOverGloo", 2, Route::Over::Gloo}};
}

std::string obstacle(const Route& /*route*/) {
  return {};
}

c10::Device set_up(const Route& route, const Group& world) {
  if (route.over != Route::Over::Device) {
    ::setenv("SIMULATED_DEVICE", "the-only-one", 1);
  }
  return select_device(world);
}

void hold(c10::Stream stream) {
  simulated::enqueue_hold(stream.id());
}

}  // namespace isograd::testing::rig

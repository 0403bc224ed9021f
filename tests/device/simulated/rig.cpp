#include "device/rig.h"

#include <isograd/init.h>

#include <cstdlib>
#include <thread>

#include "device/simulated/device.h"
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

void impose_hardships() {
  simulated::set_resident_kernels(1);
  simulated::run_short_of_memory();
}

void delay(c10::Stream stream) {
  simulated::enqueue(stream.id(),
                     [] { std::this_thread::sleep_for(std::chrono::milliseconds(300)); });
}

void hold(c10::Stream stream) {
  simulated::enqueue_hold(stream.id());
}

}  // namespace isograd::testing::rig

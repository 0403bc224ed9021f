#include <ATen/DeviceAccelerator.h>
#include <ATen/cuda/Sleep.h>
#include <c10/core/StreamGuard.h>
#include <isograd/init.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>

#include "base/text.h"
#include "device/rig.h"

namespace isograd::testing::rig {
namespace {

/// About 0.3 s, which is far longer than the host takes to launch a test's step.
constexpr std::int64_t kHoldCycles = 600'000'000;

/// Asks a child, because a process that has used CUDA cannot fork ranks.
int count_gpus() {
  const pid_t child = ::fork();
  if (child == 0) {
    ::_exit(at::accelerator::deviceCount());
  }
  int status = 0;
  ::waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 0;
}

}  // namespace

std::vector<Route> routes() {
  return {{"OneRankOverNccl", 1, Route::Over::Device},
          {"TwoRanksOverNccl", 2, Route::Over::Device},
          {"FourRanksOverNccl", 4, Route::Over::Device},
          {"OneGpuOverSharedMemory", 2, Route::Over::SharedMemory},
          {"OneGpuOverGloo", 2, Route::Over::Gloo}};
}

std::string obstacle(const Route& route) {
  const int gpus = count_gpus();
  const int needed = route.ranks > 2 && route.over == Route::Over::Device ? route.ranks : 1;
  return gpus >= needed ? ""
                        : text("This machine has ", gpus, " GPUs, and the test needs ", needed);
}

c10::Device set_up(const Route& route, const Group& world) {
  ::setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  ::setenv("NCCL_IB_DISABLE", "1", 1);
  // Streams that share a hardware queue would wait for each other.
  ::setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  if (route.over != Route::Over::Device) {
    return {c10::kCUDA, 0};
  }
  if (at::accelerator::deviceCount() < route.ranks) {
    // NCCL then takes the ranks for different hosts, and connects them through loopback.
    ::setenv("NCCL_HOSTID", text("rank", world.rank()).c_str(), 1);
  }
  return select_device(world);
}

void delay(c10::Stream stream) {
  hold(stream);
}

// A real device cannot be made to.
void impose_hardships() {}

void hold(c10::Stream stream) {
  const c10::StreamGuard guard(stream);
  at::cuda::sleep(kHoldCycles);
}

}  // namespace isograd::testing::rig

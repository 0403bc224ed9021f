#include "gloo.h"

#include <mpi.h>
#include <sched.h>
#include <unistd.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <future>
#include <string>
#include <system_error>

namespace bench {
namespace {

int check(int result, const char* call) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category(), call);
  }
  return result;
}

/// A store in a new temporary file, which the last rank to drop the store removes.
c10::intrusive_ptr<c10d::Store> make_store(const isograd::Group& world) {
  std::string path = std::filesystem::temp_directory_path() / "isograd-bench-XXXXXX";
  if (world.rank() == 0) {
    ::close(check(::mkstemp(path.data()), "mkstemp"));
  }
  MPI_Bcast(path.data(), static_cast<int>(path.size()), MPI_CHAR, 0, MPI_COMM_WORLD);
  return c10::make_intrusive<c10d::FileStore>(path, world.size());
}

/// Collective. The CPUs that any rank is bound to.
cpu_set_t cpus_of_job() {
  cpu_set_t cpus{};
  check(::sched_getaffinity(0, sizeof cpus, &cpus), "sched_getaffinity");
  MPI_Allreduce(MPI_IN_PLACE, &cpus, sizeof cpus, MPI_BYTE, MPI_BOR, MPI_COMM_WORLD);
  return cpus;
}

c10::intrusive_ptr<c10d::ProcessGroup> make_group(const isograd::Group& world, int policy) {
  using Gloo = c10d::ProcessGroupGloo;
  const auto store = make_store(world);
  const cpu_set_t cpus = cpus_of_job();
  // Gloo's threads inherit their affinity and policy from the thread that starts them.
  auto backend = std::async(std::launch::async, [&] {
    const sched_param priority{};
    check(::sched_setaffinity(0, sizeof cpus, &cpus), "sched_setaffinity");
    check(::sched_setscheduler(0, policy, &priority), "sched_setscheduler");
    const auto options = Gloo::Options::create();
    options->devices.push_back(Gloo::createDeviceForHostname("127.0.0.1"));
    return c10::make_intrusive<Gloo>(store, world.rank(), world.size(), options);
  });

  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, world.rank(), world.size());
  group->setBackend(c10::DeviceType::CPU, c10d::ProcessGroup::GLOO, backend.get());
  group->setDefaultBackend(c10d::ProcessGroup::GLOO);
  return group;
}

}  // namespace

std::vector<GlooGroup> make_gloo_groups(const isograd::Group& world) {
  return {{"default", make_group(world, SCHED_OTHER)},
          {"SCHED_BATCH", make_group(world, SCHED_BATCH)}};
}

}  // namespace bench

#include "base/cores.h"

#include <sched.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>
#include <thread>

namespace isograd {
namespace {

std::optional<int> quota_in(const std::filesystem::path& group) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  std::ifstream(group / "cpu.max") >> quota >> period;
  std::ifstream(group / "cpu.cfs_quota_us") >> quota;
  std::ifstream(group / "cpu.cfs_period_us") >> period;
  return quota > 0 && period > 0 ? std::optional(static_cast<int>((quota + period - 1) / period))
                                 : std::nullopt;
}

}  // namespace

std::vector<int> allowed_cpus() {
  cpu_set_t set;
  const bool known = ::sched_getaffinity(0, sizeof set, &set) == 0;
  const int limit = known ? CPU_SETSIZE : static_cast<int>(std::thread::hardware_concurrency());
  std::vector<int> cpus;
  for (int cpu = 0; cpu < limit; ++cpu) {
    if (!known || CPU_ISSET(cpu, &set)) {
      cpus.push_back(cpu);
    }
  }
  return cpus;
}

std::optional<int> core_quota(const std::filesystem::path& root) {
  std::optional<int> least;
  std::ifstream memberships(root / "proc/self/cgroup");
  // A line is ID:CONTROLLERS:PATH, and has no controllers in version 2.
  for (std::string id, controllers, path; std::getline(memberships, id, ':') &&
                                          std::getline(memberships, controllers, ':') &&
                                          std::getline(memberships, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    // A container may have its own group at the top, and none of the folders that `path` names.
    std::filesystem::path folder = root / "sys/fs/cgroup" / (controllers.empty() ? "" : "cpu");
    for (const auto& part : std::filesystem::path(path)) {
      folder /= part.relative_path();
      if (const std::optional<int> quota = quota_in(folder)) {
        least = std::min(*quota, least.value_or(*quota));
      }
    }
  }
  return least;
}

int usable_cores() {
  const int cpus = static_cast<int>(allowed_cpus().size());
  return std::max(1, std::min(cpus, core_quota().value_or(cpus)));
}

}  // namespace isograd

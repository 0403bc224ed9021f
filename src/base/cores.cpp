#include "base/cores.h"

#include <sched.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <thread>

namespace isograd {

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

std::optional<int> core_quota() {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period && quota > 0 && period > 0) {
    return static_cast<int>((quota + period - 1) / period);
  }
  return std::nullopt;
}

int usable_cores() {
  const int cpus = static_cast<int>(allowed_cpus().size());
  return std::max(1, std::min(cpus, core_quota().value_or(cpus)));
}

}  // namespace isograd

#pragma once

#include <optional>
#include <vector>

namespace isograd {

/// The CPUs that this process may run on.
std::vector<int> allowed_cpus();

/// How many cores' worth of time this process's control group may use, if that is limited.
std::optional<int> core_quota();

/// How many cores this process can keep busy: at least one.
int usable_cores();

}  // namespace isograd

#pragma once

#include <filesystem>
#include <optional>
#include <vector>

namespace isograd {

/// The CPUs that this process may run on.
std::vector<int> allowed_cpus();

/// How many cores' worth of time this process may use, if its control group or a parent of that
/// limits it. It reads /proc and /sys below `root`.
std::optional<int> core_quota(const std::filesystem::path& root = "/");

/// How many cores this process can keep busy: at least one.
int usable_cores();

}  // namespace isograd

#include <fstream>

#include "base/cores.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

/// `groups` has the files below /sys/fs/cgroup.
std::optional<int> quota_with(const std::string& memberships,
                              std::map<std::filesystem::path, std::string> groups) {
  const ScratchFolder root;
  groups["../../../proc/self/cgroup"] = memberships;
  for (const auto& [name, content] : groups) {
    const auto file = (root.path() / "sys/fs/cgroup" / name).lexically_normal();
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file) << content << "\n";
  }
  return core_quota(root.path());
}

TEST(CoreQuota, IsTheLeastOfAGroupAndItsParentsInVersionTwo) {
  EXPECT_EQ(quota_with("0::/", {{"cpu.max", "250000 100000"}}), 3);
  EXPECT_EQ(quota_with("0::/pod/box", {{"pod/cpu.max", "200000 100000"},
                                       {"pod/box/cpu.max", "max 100000"},
                                       {"other/cpu.max", "100000 100000"}}),
            2);
  EXPECT_EQ(quota_with("0::/pod", {{"pod/cpu.max", "max 100000"}}), std::nullopt);
}

TEST(CoreQuota, IsReadInVersionOne) {
  const std::string memberships = "5:cpuset:/small\n4:cpu,cpuacct:/docker/abc\n0::/";
  // In a container, the group is at the top.
  EXPECT_EQ(quota_with(memberships,
                       {{"cpu/cpu.cfs_quota_us", "400000"}, {"cpu/cpu.cfs_period_us", "100000"}}),
            4);
  EXPECT_EQ(quota_with(memberships, {{"cpu/cpu.cfs_quota_us", "-1"},
                                     {"cpu/cpu.cfs_period_us", "100000"},
                                     {"cpu/small/cpu.cfs_quota_us", "1000"},
                                     {"cpu/small/cpu.cfs_period_us", "1000"},
                                     {"cpu/docker/abc/cpu.cfs_quota_us", "100000"},
                                     {"cpu/docker/abc/cpu.cfs_period_us", "50000"}}),
            2);
}

}  // namespace
}  // namespace isograd::testing

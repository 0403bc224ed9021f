#pragma once

#include <isograd/group.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include <string>
#include <vector>

namespace bench {

struct GlooGroup {
  std::string settings;
  c10::intrusive_ptr<c10d::ProcessGroup> group;
};

/// Collective. LibTorch's own process groups over the ranks of `world`, with Gloo on the loopback
/// device as their backend.
///
/// Gloo works on threads of its own, and binding a rank to one core can cost it milliseconds a call
/// as they preempt each other. So these threads may use all of the job's cores, and the groups
/// differ in how the kernel schedules them.
std::vector<GlooGroup> make_gloo_groups(const isograd::Group& world);

}  // namespace bench

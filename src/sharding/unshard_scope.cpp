#include "sharding/unshard_scope.h"

#include <isograd/error.h>

#include <algorithm>

namespace isograd {

std::vector<UnshardScope::Target> UnshardScope::targets_of(std::span<const at::Tensor> parameters,
                                                           const void* module) {
  std::vector<Target> targets;
  for (const at::Tensor& parameter : parameters) {
    const ShardedParam::Anchor* anchor = ShardedParam::anchor_of(parameter);
    if (anchor == nullptr) {
      continue;
    }
    if (!anchor->unsharder) {
      throw UsageError(
          "These parameters have been sharded, but no parallel model has them yet. Make one that "
          "lists their module in shard_parameters.");
    }
    Target target(anchor->unsharder, anchor->unit);
    if (anchor->unsharder->identity(anchor->unit) == module) {
      return {target};
    }
    if (std::ranges::find(targets, target) == targets.end()) {
      targets.push_back(std::move(target));
    }
  }
  return targets;
}

UnshardScope::UnshardScope(const std::vector<Target>& targets) {
  try {
    for (const auto& [unsharder, unit] : targets) {
      visits_.emplace_back(unsharder, unsharder->enter(unit));
    }
  } catch (...) {
    end({}, ShardedParam::Changes::IfAutogradSawAny);
    throw;
  }
}

UnshardScope::~UnshardScope() {
  try {
    end({}, ShardedParam::Changes::IfAutogradSawAny);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job keeps the error.
  }
}

at::Tensor UnshardScope::copy_if_sharded(const at::Tensor& output) {
  return ShardedParam::of(output) != nullptr ? output.clone() : output;
}

void UnshardScope::end(std::span<const at::Tensor> outputs, ShardedParam::Changes changes) {
  for (const auto& [unsharder, visit] : std::exchange(visits_, {})) {
    unsharder->leave(visit, outputs, changes);
  }
}

}  // namespace isograd

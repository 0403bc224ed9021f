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

UnshardScope::UnshardScope(const std::vector<Target>& targets, Unsharder::Purpose purpose) {
  try {
    for (const auto& [unsharder, unit] : targets) {
      if (unsharder->has_parameters(unit)) {
        visits_.emplace_back(unsharder, unsharder->enter(unit, purpose));
      }
    }
  } catch (...) {
    leave({}, ShardedParam::Changes::Discard);
    throw;
  }
}

UnshardScope::~UnshardScope() {
  try {
    end({});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job keeps the error.
  }
}

at::Tensor UnshardScope::copy_if_sharded(const at::Tensor& output) {
  return ShardedParam::of(output) != nullptr ? output.clone() : output;
}

at::Tensor UnshardScope::lend_if_sharded(const at::Tensor& entry) {
  const ShardedParam::Anchor* anchor = ShardedParam::anchor_of(entry);
  const at::Tensor whole = anchor != nullptr ? anchor->param->unsharded() : at::Tensor();
  const bool is_whole = whole.defined() && entry.sizes() == whole.sizes() &&
                        entry.strides() == whole.strides() && entry.dtype() == whole.dtype() &&
                        entry.numel() > 0;
  return is_whole ? anchor->unsharder->lend(*anchor->param) : copy_if_sharded(entry);
}

void UnshardScope::end(std::span<const at::Tensor> outputs) {
  leave(outputs, ShardedParam::Changes::Keep);
}

void UnshardScope::end_edit() {
  try {
    for (auto& [unsharder, visit] : visits_) {
      unsharder->agree_on_edits(visit);
    }
  } catch (...) {
    leave({}, ShardedParam::Changes::Discard);
    throw;
  }
  end({});
}

void UnshardScope::leave(std::span<const at::Tensor> outputs, ShardedParam::Changes changes) {
  for (const auto& [unsharder, visit] : std::exchange(visits_, {})) {
    unsharder->leave(visit, outputs, changes);
  }
}

}  // namespace isograd

#include "sharding/unshard_scope.h"

#include <isograd/error.h>

#include <algorithm>

namespace isograd {

std::vector<UnshardScope::Target> UnshardScope::targets_of(std::span<const at::Tensor> parameters,
                                                           const void* module) {
  std::vector<Target> targets;
  for (const at::Tensor& parameter : parameters) {
    const UnitMember* member = UnitMember::of(parameter);
    if (member == nullptr) {
      continue;
    }
    Target target = member->home();
    if (!target.first) {
      throw UsageError(
          "These parameters have been sharded, but no parallel model has them yet. Make one that "
          "lists their module in shard_parameters.");
    }
    if (target.first->identity(target.second) == module) {
      return {target};
    }
    if (std::ranges::find(targets, target) == targets.end()) {
      targets.push_back(std::move(target));
    }
  }
  return targets;
}

UnshardScope::UnshardScope(const std::vector<Target>& targets, UnitSource::Purpose purpose) {
  try {
    for (const auto& [source, unit] : targets) {
      if (source->has_parameters(unit)) {
        visits_.emplace_back(source, source->enter(unit, purpose));
      }
    }
  } catch (...) {
    leave({}, WeightChanges::Discard);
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
  return UnitMember::of(output) != nullptr ? output.clone() : output;
}

at::Tensor UnshardScope::lend_if_sharded(const at::Tensor& entry) {
  const UnitMember* member = UnitMember::of(entry);
  return member != nullptr ? member->lend(entry) : entry;
}

void UnshardScope::end(std::span<const at::Tensor> outputs) {
  leave(outputs, WeightChanges::Keep);
}

void UnshardScope::end_edit() {
  try {
    for (auto& [source, visit] : visits_) {
      source->agree_on_edits(visit);
    }
  } catch (...) {
    leave({}, WeightChanges::Discard);
    throw;
  }
  end({});
}

void UnshardScope::leave(std::span<const at::Tensor> outputs, WeightChanges changes) {
  for (const auto& [source, visit] : std::exchange(visits_, {})) {
    source->leave(visit, outputs, changes);
  }
}

}  // namespace isograd

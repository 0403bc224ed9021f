#include "sharding/gathering.h"

#include <isograd/error.h>

#include <algorithm>

namespace isograd {

std::vector<Gathering::Target> Gathering::targets_of(std::span<const at::Tensor> parameters,
                                                     const void* module) {
  std::vector<Target> targets;
  for (const at::Tensor& parameter : parameters) {
    const SplitWeights::Deed* deed = SplitWeights::deed_of(parameter);
    if (deed == nullptr) {
      continue;
    }
    if (!deed->gatherer) {
      throw UsageError(
          "These parameters have been sharded, but no parallel model has them yet. Make one that "
          "lists their module in shard_parameters.");
    }
    Target target(deed->gatherer, deed->unit);
    if (deed->gatherer->identity(deed->unit) == module) {
      return {target};
    }
    if (std::ranges::find(targets, target) == targets.end()) {
      targets.push_back(std::move(target));
    }
  }
  return targets;
}

Gathering::Gathering(const std::vector<Target>& targets) {
  try {
    for (const auto& [gatherer, unit] : targets) {
      visits_.emplace_back(gatherer, gatherer->enter(unit));
    }
  } catch (...) {
    end({}, SplitWeights::Changes::IfAutogradSawAny);
    throw;
  }
}

Gathering::~Gathering() {
  try {
    end({}, SplitWeights::Changes::IfAutogradSawAny);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the job keeps the error.
  }
}

at::Tensor Gathering::lasting(const at::Tensor& output) {
  return SplitWeights::of(output) != nullptr ? output.clone() : output;
}

void Gathering::end(std::span<const at::Tensor> outputs, SplitWeights::Changes changes) {
  for (const auto& [gatherer, visit] : std::exchange(visits_, {})) {
    gatherer->leave(visit, outputs, changes);
  }
}

}  // namespace isograd

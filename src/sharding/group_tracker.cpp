#include "sharding/group_tracker.h"

#include <c10/util/hash.h>
#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "sharding/fields.h"

namespace isograd {

void GroupTracker::check_unchanged(const std::vector<Optimizer::ParamGroup>& groups) const {
  for (std::size_t group = 0; group < size(); ++group) {
    if (group >= groups.size() ||
        !std::ranges::equal(groups[group].parameters, groups_[group].given, &at::Tensor::is_same)) {
      throw UsageError(text("The parameters of the ShardedOptimizer's group ", group,
                            " have been changed. Use add_param_group, or make a new optimizer."));
    }
  }
}

void GroupTracker::add(const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> added = distinct(parameters);
  if (std::ranges::any_of(added,
                          [&](const at::Tensor& each) { return known_.contains(id_of(each)); })) {
    throw UsageError(text("A parameter of group ", size(), " is in an earlier group too."));
  }
  std::ranges::transform(added, std::inserter(known_, known_.end()), id_of);
  groups_.push_back({parameters, std::move(added)});
}

void GroupTracker::update_settings(std::size_t group, const Fields& settings,
                                   c10::function_ref<void(const Fields&)> apply) {
  Tracked& tracked = groups_[group];
  Fields changes;
  for (const auto& [name, value] : settings) {
    const auto old = tracked.settings.find(name);
    if (old == tracked.settings.end() || old->second != value) {
      changes.emplace(name, value);
    }
  }
  if (!changes.empty() || settings.size() != tracked.settings.size()) {
    apply(changes);
    tracked.settings = settings;
    tracked.hash = 0;
    for (const auto& [name, value] : settings) {
      tracked.hash = c10::get_hash(tracked.hash, name, isograd::describe(value));
    }
  }
}

std::size_t GroupTracker::settings_hash() const {
  std::size_t hash = 0;
  for (const Tracked& tracked : groups_) {
    hash = c10::hash_combine(hash, tracked.hash);
  }
  return hash;
}

std::vector<std::string> GroupTracker::describe(std::size_t first,
                                                Describe describe_parameter) const {
  std::vector<std::string> lines;
  for (std::size_t group = first; group < size(); ++group) {
    for (const auto& [name, value] : groups_[group].settings) {
      lines.push_back(text(name, "=", isograd::describe(value), " in group ", group));
    }
    for (std::size_t index = 0; index < parameters(group).size(); ++index) {
      lines.push_back(describe_parameter(parameters(group)[index],
                                         text("parameter ", index, " of group ", group)));
    }
  }
  return lines;
}

}  // namespace isograd

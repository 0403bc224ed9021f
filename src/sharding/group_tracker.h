#pragma once

#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <string>
#include <unordered_set>
#include <vector>

#include "compat/tensor.h"
#include "sharding/optimizer.h"

namespace isograd {

/// The outer optimizer's parameter groups, as they were last seen. The user may add groups and
/// change settings at any time, and tells nobody, so each collective call looks for both. Local.
class GroupTracker {
 public:
  /// Gives the line for a parameter, whose `place` is such as "parameter 3 of group 0".
  using Describe = c10::function_ref<std::string(const at::Tensor&, const std::string& place)>;

  [[nodiscard]] std::size_t size() const { return groups_.size(); }
  /// Each once, although a module lists a tied parameter for each of its names.
  [[nodiscard]] const std::vector<at::Tensor>& parameters(std::size_t group) const {
    return groups_[group].distinct;
  }

  /// Throws a `UsageError` if a known group has other parameters in `groups`.
  void check_unchanged(const std::vector<Optimizer::ParamGroup>& groups) const;
  /// Adds a group, with no settings yet. Throws a `UsageError` if an earlier one has a parameter
  /// too.
  void add(const std::vector<at::Tensor>& parameters);
  /// Passes the changed settings, if any, to `apply`. They count as seen only if it returns.
  void update_settings(std::size_t group, const Fields& settings,
                       c10::function_ref<void(const Fields&)> apply);

  /// Of all groups' settings.
  [[nodiscard]] std::size_t settings_hash() const;
  /// One line for each setting and parameter of the groups from `first` on, for `require_equal`.
  [[nodiscard]] std::vector<std::string> describe(std::size_t first,
                                                  Describe describe_parameter) const;

 private:
  struct Tracked {
    std::vector<at::Tensor> given;
    std::vector<at::Tensor> distinct;
    Fields settings;
    std::size_t hash = 0;
  };

  std::vector<Tracked> groups_;
  std::unordered_set<TensorId> known_;
};

}  // namespace isograd

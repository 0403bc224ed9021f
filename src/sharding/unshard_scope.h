#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "sharding/unit_source.h"

namespace isograd {

/// Keeps some units unsharded while it lives. It wraps each call of a unit, and each `gathered`
/// block.
class UnshardScope {
 public:
  using Target = UnitMember::Unit;

  /// The units that have any of `parameters`, or only that of `module` if that is a unit.
  static std::vector<Target> targets_of(std::span<const at::Tensor> parameters, const void* module);

  /// Collective, unless there are no targets.
  UnshardScope(const std::vector<Target>& targets, UnitSource::Purpose purpose);
  UnshardScope(const UnshardScope&) = delete;
  UnshardScope& operator=(const UnshardScope&) = delete;
  ~UnshardScope();

  /// `output`, or a copy if it is a view of sharded weights, which are about to be freed.
  static at::Tensor copy_if_sharded(const at::Tensor& output);
  /// The same for an entry of a `state_dict`. An edit to a copy of a whole parameter is kept.
  static at::Tensor lend_if_sharded(const at::Tensor& entry);

  /// Local. Ends a call, as `UnitSource::leave`.
  void end(std::span<const at::Tensor> outputs);
  /// Collective. Ends a block that may have edited the weights. If the ranks' edits differ, it
  /// keeps none and throws a `UsageError`.
  void end_edit();

 private:
  void leave(std::span<const at::Tensor> outputs, WeightChanges changes);

  std::vector<std::pair<std::shared_ptr<UnitSource>, UnitSource::Visit>> visits_;
};

}  // namespace isograd

#pragma once

#include <ATen/core/ivalue.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "sharding/optimizer.h"

namespace isograd::checkpoint {

/// One name of a model's state. A tied tensor has several.
struct Entry {
  /// Tensors are loaded in place. A `Value` is a Python module's extra state, which is returned.
  enum class Role : std::uint8_t { Parameter, Buffer, Value };

  std::string name;
  Role role = Role::Parameter;
  c10::IValue value;
};

/// What one rank saves or loads, in either language.
struct Subject {
  std::optional<std::vector<Entry>> model;
  std::shared_ptr<Optimizer> optimizer;
  std::shared_ptr<Channel> given_channel;
  /// What went wrong in taking the arguments. It waits for `check`, so that all ranks hear of it.
  std::exception_ptr failure;

  /// The channel of the ranks that take part, or null if this one is alone.
  [[nodiscard]] std::shared_ptr<Channel> channel() const;
  /// Local. Throws `failure`, or a `UsageError` for what no checkpoint could hold or fill.
  void check() const;
  /// For each of the optimizer's groups, the first name of each parameter. Throws a `UsageError`
  /// if one has none.
  [[nodiscard]] std::vector<std::vector<std::string>> names_in(
      const std::vector<Optimizer::Group>& groups) const;
};

}  // namespace isograd::checkpoint

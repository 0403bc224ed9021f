#pragma once

#include <ATen/core/ivalue.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "compat/tensor.h"
#include "sharding/optimizer.h"

namespace isograd {
class Executor;
}

namespace isograd::checkpoint {

/// One name of a model's state. A tied tensor has several.
struct ModelEntry {
  /// Tensors are loaded in place. A `Value` is a Python module's extra state, which is returned.
  enum class Role : std::uint8_t { Parameter, Buffer, Value };

  std::string name;
  Role role = Role::Parameter;
  c10::IValue value;
};

/// The consecutive ranks that have the same part of a model: all, or the replicas of a stage. The
/// splits of an optimizer count from the first of them.
struct ReplicaRanks {
  int first = 0;
  int count = 1;
};

/// What one rank saves or loads, in either language.
struct TrainingState {
  std::optional<std::vector<ModelEntry>> model;
  std::shared_ptr<Optimizer> optimizer;
  std::shared_ptr<Communicator> given_comm;
  /// Set if the model is this rank's stage of it.
  std::shared_ptr<const Executor> pipeline;
  /// What went wrong in taking the arguments. It waits for `check`, so that all ranks hear of it.
  std::exception_ptr failure;

  /// The communicator of the ranks that take part, or null if this one is alone.
  [[nodiscard]] std::shared_ptr<Communicator> comm() const;
  [[nodiscard]] ReplicaRanks replica_ranks() const;
  /// The name under which all stages store each tensor of a pipeline, and whether this one writes
  /// it.
  [[nodiscard]] std::unordered_map<TensorId, std::pair<std::string, bool>> shared_names() const;
  /// Local. Throws `failure`, or a `UsageError` for what no checkpoint could hold or fill.
  void check() const;
  /// For each of the optimizer's groups, the first name of each parameter. Throws a `UsageError`
  /// if one has none.
  [[nodiscard]] std::vector<std::vector<std::string>> names_in(
      const std::vector<Optimizer::Group>& groups) const;
};

}  // namespace isograd::checkpoint

#pragma once

#include <ATen/core/ivalue.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "comm/shard_spec.h"
#include "compat/tensor.h"
#include "gradients/param_layout.h"
#include "pipeline/stage_description.h"
#include "sharding/optimizer.h"

namespace isograd::checkpoint {

class StateKeeper;

/// One entry of a model's `state_dict`. A tied tensor has one for each of its names.
struct ModelEntry {
  /// Parameters and buffers are loaded in place. A `Value` is a Python module's extra state, which
  /// `load` returns.
  enum class Role : std::uint8_t { Parameter, Buffer, Value };

  std::string name;
  Role role = Role::Parameter;
  c10::IValue value;
  /// Set if its value is neither written nor read.
  bool is_left_out = false;

  /// Whether it is a parameter that needs no gradient.
  [[nodiscard]] bool is_frozen() const;
  /// Set for a parameter whose weights are sharded.
  [[nodiscard]] std::optional<FlatShards> weight_shards() const;
};

/// The sizes of a tensor in the unsplit model.
std::vector<std::int64_t> full_sizes_of(const at::Tensor& tensor);

/// The consecutive ranks that have the same part of the model as this one: all ranks, or those with
/// its stage and its tensor rank. A sharded optimizer's `ShardSpec`s number ranks from `first`.
struct ReplicaRanks {
  int first = 0;
  int count = 1;
  /// As `first`, for the same stage and tensor rank 0. Those ranks write what is not split.
  int first_unsplit = 0;
};

/// The model and the optimizer that one rank saves or loads, from C++ or from Python.
struct TrainingState {
  std::optional<std::vector<ModelEntry>> model;
  std::shared_ptr<Optimizer> optimizer;
  /// That of the group which the user passed, if any.
  std::shared_ptr<Communicator> given_comm;
  /// Set if `model` is this rank's stage of a pipeline.
  std::shared_ptr<const StageDescription> pipeline;
  /// An error from converting the arguments. `check` throws it, at a point where all ranks hear of
  /// it.
  std::exception_ptr failure;
  /// Set if this rank acts alone, whichever ranks share the model.
  bool is_alone = false;
  /// This process's rank among all. By default it is that in the job.
  std::optional<int> global_rank;
  /// If set, it completes this state, and makes the call.
  std::shared_ptr<StateKeeper> keeper;
  /// Set if a rank that the job has dropped may hold the folder's lock, and never release it.
  bool takes_lock_over = false;
  /// Set by `comm`.
  mutable std::shared_ptr<Communicator> known_comm;

  /// Sets `is_left_out` on the model's entries for which `condition` holds.
  void leave_out(const std::function<bool(const ModelEntry&)>& condition);
  /// The communicator of the ranks that take part, or null if this one is alone. The first call may
  /// be collective.
  [[nodiscard]] std::shared_ptr<Communicator> comm() const;
  /// Whether that is one of isograd's own making, in which the ranks have another order than the
  /// program gives them.
  [[nodiscard]] bool is_on_grid() const;
  /// How many ranks a tensor-parallel group has.
  [[nodiscard]] int tensor_size() const;
  [[nodiscard]] ReplicaRanks replica_ranks() const;
  /// The name under which all stages store each of this stage's tensors. Empty without a pipeline.
  [[nodiscard]] std::unordered_map<TensorId, std::string> pipeline_names() const;
  /// Whether `tensor` is tied to one on an earlier stage. That stage saves it and its optimizer
  /// state.
  [[nodiscard]] bool is_saved_by_earlier_stage(const at::Tensor& tensor) const;
  /// How the optimizer shards the state of `parameter`, if it does.
  [[nodiscard]] std::optional<FlatShards> state_shards(const at::Tensor& parameter) const;
  /// Local. Throws `failure`, or a `UsageError` for what no checkpoint could hold or fill.
  void check() const;
  /// Local. Throws a `UsageError` if an update of the model's weights has failed half-way.
  void check_no_half_update() const;
  /// For each of the optimizer's groups, the first name of each parameter. Throws a `UsageError`
  /// for a parameter that is not in the model.
  [[nodiscard]] std::vector<std::vector<std::string>> names_in(
      const std::vector<Optimizer::ParamGroup>& groups) const;
};

}  // namespace isograd::checkpoint

#pragma once

#include <ATen/core/ivalue.h>

#include <set>
#include <string>

#include "checkpoint/manifest.h"
#include "checkpoint/part.h"
#include "checkpoint/training_state.h"

namespace isograd::checkpoint {

/// What one rank can write of a checkpoint. It refers to the tensors, and copies none.
class SavePlan {
 public:
  /// Local. Throws a `UsageError` for anything that a checkpoint cannot hold.
  SavePlan(const TrainingState& training, const c10::IValue& extra, int rank);

  /// What this rank speaks for: the sharded states of which it is the first owner, and on the first
  /// of its holders all else. It has no id and no parts.
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  /// The keys of the tensors that any rank could write. Until they are dealt, the first holder owns
  /// them.
  [[nodiscard]] const std::set<std::string>& replicated() const { return replicated_; }
  /// A checksum of the first few elements of each replicated parameter.
  [[nodiscard]] std::string sample() const;

  /// What `agreed` asks of this rank. Throws a `UsageError` if this rank has other tensors.
  [[nodiscard]] WriteItems items_for(const Catalog& agreed) const;

 private:
  void add(const std::string& key, WriteItem item);
  void add_replicated(const std::string& key, const at::Tensor& tensor);
  Json add_value(const c10::IValue& value, const std::string& place, int writer);
  EncodedFields add_model(const TrainingState& training);
  EncodedFields add_state(const Fields& state, const std::string& name, const at::Tensor& parameter,
                          const std::optional<ShardSpec>& spec);
  SavedOptimizer add_optimizer(const TrainingState& training);

  int rank_;
  ReplicaRanks replica_ranks_;
  Manifest manifest_;
  WriteItems items_;
  std::set<std::string> replicated_;
  std::vector<at::Tensor> replicated_parameters_;
};

/// Has `replica_ranks` write about equally much of the tensors under `keys`, in few pieces.
void assign_writers(Catalog& catalog, const std::set<std::string>& keys,
                    ReplicaRanks replica_ranks);

}  // namespace isograd::checkpoint

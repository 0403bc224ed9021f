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

  /// This rank's contribution to the manifest: the sharded tensors and states whose first range it
  /// owns, and on the first replica everything else too. It has no id and no parts.
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  /// The manifest's member on sliced tensors, as far as this rank has them.
  [[nodiscard]] const Json& sliced() const { return sliced_; }
  /// The keys of the tensors that every replica has in full. The first replica is their writer
  /// until `assign_writers` spreads them out.
  [[nodiscard]] const std::set<std::string>& replicated() const { return replicated_; }
  /// A checksum of all elements of those tensors. Only replicas that agree on it may share the
  /// writing. Empty if there is one replica.
  [[nodiscard]] std::string replicated_checksum() const;

  /// What this rank must write, given the catalog that rank 0 has merged from all plans. Throws a
  /// `UsageError` if the catalog does not match this rank's tensors.
  [[nodiscard]] WriteItems items_for(const Catalog& agreed) const;

 private:
  /// The key under which this rank's tensor group stores what it has of a tensor, if it stores any.
  std::optional<std::string> own_key(const std::string& key,
                                     const std::optional<ParamLayout::DimSplit>& split);
  /// `spec` with the ranks of the checkpoint. Under hybrid sharding only the first group writes,
  /// and the others get nothing.
  [[nodiscard]] std::optional<ShardSpec> written_spec(const FlatShards& shards) const;
  void add(const std::string& key, WriteItem item);
  void add_parameter(const std::string& whole_key, const at::Tensor& parameter);
  void add_replicated(const std::string& key, const at::Tensor& tensor);
  Json add_value(const c10::IValue& value, const std::string& place, int writer);
  EncodedFields add_model(const TrainingState& training);
  EncodedFields add_state(const Fields& state, const std::string& name, const at::Tensor& parameter,
                          const std::optional<ShardSpec>& spec);
  SavedOptimizer add_optimizer(const TrainingState& training);

  int rank_;
  ReplicaRanks replica_ranks_;
  Manifest manifest_;
  Json sliced_ = Json::object();
  WriteItems items_;
  std::set<std::string> replicated_;
};

/// Divides the writing of the tensors under `keys` about evenly among `replica_ranks`, in few
/// ranges.
void assign_writers(Catalog& catalog, const std::set<std::string>& keys,
                    ReplicaRanks replica_ranks);

}  // namespace isograd::checkpoint

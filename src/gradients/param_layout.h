#pragma once

// The one description of how a parameter is spread over ranks. Each wrapper, optimizer or pipeline
// adds what it decides with `add_to_layout`. The reducer, the optimizer, clipping, the drift check,
// checkpoints and `verify` read the whole with `layout_of`.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "comm/shard_spec.h"
#include "compat/storage.h"

namespace isograd {

class Communicator;
class Optimizer;
class Reducer;

/// A tensor's elements as flat ranges, each with one owner among the ranks of `comm`.
struct FlatShards {
  std::shared_ptr<Communicator> comm;
  ShardSpec spec;

  /// This rank's range.
  [[nodiscard]] ShardSpec::Range own() const;
};

struct ParamLayout {
  /// For tensor parallelism: the parameter is a slice of a larger tensor, which has `full_size`
  /// entries along `dim`. The other ranks of `comm` have the other slices.
  struct DimSplit {
    std::shared_ptr<Communicator> comm;
    std::int64_t dim = 0;
    std::int64_t offset = 0;
    std::int64_t full_size = 0;

    /// The sizes of the larger tensor, given those of the slice.
    [[nodiscard]] std::vector<std::int64_t> full_sizes(at::IntArrayRef sizes) const;
  };
  struct PipelineStage {
    int stages = 1;
    /// False on a later stage that has a copy of a tied weight.
    bool is_first_user = true;
    /// True for a copy that gets its values from the first user, and so keeps no gradient.
    bool is_transmitted = false;
  };

  std::optional<DimSplit> split;
  std::optional<PipelineStage> pipeline;
  /// The ranks that have the same parameter.
  std::shared_ptr<Communicator> replicas;
  /// For hybrid sharding: this rank's group, among which the ranges are divided. `replicas` then
  /// consists of several such groups, one after another, and each has a copy of every range.
  std::shared_ptr<Communicator> shard_group;
  /// If set, each of these ranks computes a partial sum of the gradient, so their gradients are
  /// added and not averaged.
  std::shared_ptr<Communicator> partial_over;
  /// The wrappers that have the parameter, oldest first. Only a frozen parameter can have several.
  std::vector<std::weak_ptr<Reducer>> reducers;
  /// Levels 1 to 3: how each sharded optimizer that has the parameter divides its state and its
  /// update. A wrapper that is given the optimizer divides the gradient in the same way.
  std::vector<std::pair<const Optimizer*, FlatShards>> states;
  /// Level 3: how the weights are divided. `ShardedStorage` gives this, and not `add_to_layout`.
  std::optional<FlatShards> weights;

  /// Null unless `optimizer`, which may be null, shards this parameter.
  [[nodiscard]] const FlatShards* state_of(const Optimizer* optimizer) const;
  /// Whether this rank is the one to count its elements, among the stages and the data-parallel
  /// ranks: those of its range of `shards`, or the whole parameter if `shards` is null.
  [[nodiscard]] bool is_primary(const FlatShards* shards = nullptr) const;
};

/// Is attached to the storage of a parameter with sharded weights. The weights' ranges are kept
/// there because they also hold for its views, and stop holding when `.data` is replaced.
class ShardedStorage : public StorageOwner {
 public:
  [[nodiscard]] virtual const FlatShards& shards() const = 0;
  /// That of the shards.
  [[nodiscard]] virtual at::ScalarType dtype() const = 0;
  /// This rank's range, flat.
  [[nodiscard]] virtual const at::Tensor& own() const = 0;
  /// As `own`, for a caller that will write to it. Throws a `UsageError` if it may not.
  [[nodiscard]] virtual const at::Tensor& own_to_write() const = 0;
};

/// The dtype in which a parameter's weights are kept. The parameter itself has another one while it
/// is gathered in a `param_dtype`.
at::ScalarType stored_dtype(const at::Tensor& parameter);

/// The message for a parameter, which it calls `name`, that no longer has the size of its `spec`.
std::string describe_resize(const std::string& name, const ShardSpec& spec,
                            const at::Tensor& parameter);

/// Keeps some facts in a parameter's layout for as long as it lives.
using LayoutEntry = std::shared_ptr<const ParamLayout>;

/// These are local and thread-safe. Where two entries set the same field, the newer one counts.
[[nodiscard]] LayoutEntry add_to_layout(const at::Tensor& parameter, ParamLayout facts);
ParamLayout layout_of(const at::Tensor& parameter);
/// Local. The ranks that have the other slices of those `parameters` that are split along a
/// dimension, or null if none is. Throws a `UsageError` if there are several such groups.
std::shared_ptr<Communicator> tensor_ranks_of(std::span<const at::Tensor> parameters);

/// Local. Throws a `UsageError`, which names `user`, if `comm` has several ranks with different
/// slices of the `parameters`.
void refuse_tensor_ranks(std::span<const at::Tensor> parameters, const Communicator& comm,
                         const char* user);

/// Which slice the parameter is, to follow its sizes in a message. Empty unless it is split.
std::string describe_split(const at::Tensor& parameter);

/// Changes whenever an entry is added or removed, so that a reader can keep what it has derived.
std::uint64_t layout_revision();

}  // namespace isograd

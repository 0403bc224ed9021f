#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "comm/shard_spec.h"
#include "gradients/param_layout.h"
#include "tensor_parallel/tensor_group.h"

namespace isograd {

/// A layer whose features are divided among a `TensorGroup`: what the C++ modules and the Python
/// ones are both made of. The caller keeps the weights, and passes this rank's slices to each call.
/// The calls that compute are collective.
class SplitLayer : public std::enable_shared_from_this<SplitLayer> {
 public:
  /// Local. The first `features % ranks` ranks get one feature more than the others. A layer with
  /// no `features` divides nothing, and serves for weights that all ranks have. Throws a
  /// `UsageError` if a rank would get no feature.
  SplitLayer(std::shared_ptr<TensorGroup> group, std::string name,
             std::optional<std::int64_t> features);

  [[nodiscard]] TensorGroup& group() const { return *group_; }
  [[nodiscard]] const std::shared_ptr<TensorGroup>& shared_group() const { return group_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::int64_t features() const { return features_; }
  [[nodiscard]] ShardSpec::Range range(int rank) const;
  [[nodiscard]] ShardSpec::Range own() const { return range(group_->comm()->info().rank); }

  /// Local. Throws a `UsageError` unless each rank would get whole heads out of `heads`.
  void check_heads(std::int64_t heads) const;
  /// Local. A copy of this rank's slice of `whole`, whose dimension `dim` has the features.
  [[nodiscard]] at::Tensor slice(const at::Tensor& whole, std::int64_t dim) const;
  /// Local. Says in the parameter's layout that it is such a slice.
  [[nodiscard]] LayoutEntry describe(const at::Tensor& parameter, std::int64_t dim) const;
  /// The whole tensor, from the ranks' slices. Unseen by autograd.
  [[nodiscard]] at::Tensor gather(const at::Tensor& slice, std::int64_t dim) const;

  /// `bias` may be undefined.
  [[nodiscard]] at::Tensor column_linear(const at::Tensor& input, const at::Tensor& weight,
                                         const at::Tensor& bias, bool gather_output,
                                         bool is_training) const;
  [[nodiscard]] at::Tensor row_linear(const at::Tensor& input, const at::Tensor& weight,
                                      const at::Tensor& bias, bool split_input) const;
  /// Lookups in a table that is split along its rows, and along its columns.
  [[nodiscard]] at::Tensor embed_rows(const at::Tensor& indices, const at::Tensor& weight,
                                      std::optional<std::int64_t> padding_index) const;
  [[nodiscard]] at::Tensor embed_columns(const at::Tensor& indices, const at::Tensor& weight,
                                         std::optional<std::int64_t> padding_index) const;

  /// Returns `whole`, for a computation of which each rank does a part. Backward adds the parts of
  /// its gradient.
  [[nodiscard]] at::Tensor share(const at::Tensor& whole) const;
  /// The same for a weight, which shares its node with no other layer.
  [[nodiscard]] at::Tensor share_weight(const at::Tensor& weight) const;

 private:
  struct Redistribute;
  /// Changes of a tensor's distribution. Each is the backward pass of the other in its pair:
  /// `Share` and `Sum`, and `Slice` and `Gather`, which work on the last dimension.
  enum class Move : std::uint8_t { Share, Sum, Slice, Gather };
  enum class Pass : std::uint8_t { Forward, Backward };

  /// Records the move for autograd, if need be.
  [[nodiscard]] at::Tensor redistribute(const at::Tensor& tensor, Move move, Pass pass) const;
  [[nodiscard]] at::Tensor perform(const at::Tensor& tensor, Move move, Pass pass) const;
  [[nodiscard]] at::Tensor all_gather(const at::Tensor& slice, std::int64_t dim,
                                      const std::string& call) const;
  void check_size(const char* what, const at::Tensor& tensor, std::int64_t dim,
                  std::int64_t expected) const;

  std::shared_ptr<TensorGroup> group_;
  std::string name_;
  std::int64_t features_;
  /// For meetings, by `Pass`: the name of the call, and what it means if the ranks' tensors differ.
  std::array<std::string, 2> calls_;
  std::array<std::string, 2> problems_;
};

/// `indices` into a table of `size` entries, as indices into its `range`. One outside the range
/// becomes 0, and is marked in the second result. One outside the table stays outside the range.
std::pair<at::Tensor, at::Tensor> local_indices(const at::Tensor& indices, ShardSpec::Range range,
                                                std::int64_t size);

}  // namespace isograd

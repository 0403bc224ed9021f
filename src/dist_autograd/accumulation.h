#pragma once

#include <functional>
#include <vector>

#include "compat/autograd_graph.h"
#include "dist_autograd/local_context.h"

namespace isograd::dist_autograd {

/// While this lives, the `.grad` of each of `leaves` is its gradient in a context, or undefined if
/// it has none. The constructor waits until no other instance holds one of those leaves.
class InPlaceOfGrad {
 public:
  InPlaceOfGrad(std::vector<at::Tensor> leaves, const Gradients& gradients);
  InPlaceOfGrad(const InPlaceOfGrad&) = delete;
  InPlaceOfGrad& operator=(const InPlaceOfGrad&) = delete;
  ~InPlaceOfGrad();

  /// Writes the leaves' current `.grad` back into `gradients`.
  void read_into(Gradients& gradients) const;

 private:
  const std::vector<at::Tensor> leaves_;
  std::vector<at::Tensor> displaced_;
};

/// Adds the leaf gradients of one distributed pass to its context.
///
/// The pass only captures gradients, so it does not run the leaves' accumulators. But a
/// data-parallel wrapper works through hooks on those accumulators. Such leaves' gradients are
/// therefore replayed through them, in a small second pass, with the context's gradients in place
/// of `.grad`.
class Accumulation {
 public:
  /// Call this once for each node that the pass reaches.
  void reach(const NodePtr& node);
  [[nodiscard]] const GraphEdges& leaves() const { return leaves_; }

  /// `gradients` are those of `leaves`. Collective if the pass has reached a wrapped model.
  void add(LocalContext& local_context, std::vector<at::Tensor> gradients);
  /// Call this instead of `add` if the pass has failed. If it had reached a wrapped model, that
  /// model's other ranks learn that the step is aborted.
  void abandon() const;

 private:
  /// The leaves whose `.grad` a wrapper may write. Empty if the pass has reached no wrapped model.
  [[nodiscard]] std::vector<at::Tensor> watched() const;
  void replay(std::vector<at::Tensor>& gradients) const;

  GraphEdges leaves_;
  /// The hooks on the wrappers' outputs that the pass has reached, for `replay` to run.
  std::vector<std::function<void()>> actions_;
};

}  // namespace isograd::dist_autograd

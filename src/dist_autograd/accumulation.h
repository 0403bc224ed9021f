#pragma once

#include <functional>
#include <vector>

#include "compat/autograd_graph.h"
#include "dist_autograd/local_context.h"

namespace isograd::dist_autograd {

/// While it lives, the `.grad` of each of `leaves` is its gradient in a context, or undefined. It
/// first waits for any other that has one of them.
class InPlaceOfGrad {
 public:
  InPlaceOfGrad(std::vector<at::Tensor> leaves, const Gradients& gradients);
  InPlaceOfGrad(const InPlaceOfGrad&) = delete;
  InPlaceOfGrad& operator=(const InPlaceOfGrad&) = delete;
  ~InPlaceOfGrad();

  /// Writes what those `.grad` are now into `gradients`.
  void read_into(Gradients& gradients) const;

 private:
  const std::vector<at::Tensor> leaves_;
  std::vector<at::Tensor> displaced_;
};

/// Adds one pass's gradients to a context's.
///
/// A data-parallel wrapper listens to its parameters' accumulators. So those gradients go through
/// them after all, in a small pass of their own, with the context's gradients in place of `.grad`.
class Accumulation {
 public:
  /// For each node of the pass, once.
  void reach(const NodePtr& node);
  [[nodiscard]] const GraphEdges& leaves() const { return leaves_; }

  /// `gradients` are those of `leaves`. Collective if the pass has reached a wrapped model.
  void add(LocalContext& local_context, std::vector<at::Tensor> gradients);
  /// For a pass that has failed. Tells the other ranks of a wrapped model that it had reached.
  void abandon() const;

 private:
  /// The leaves whose `.grad` a wrapper may write. Empty if the pass has reached none.
  [[nodiscard]] std::vector<at::Tensor> watched() const;
  void replay(std::vector<at::Tensor>& gradients) const;

  GraphEdges leaves_;
  /// Of the wrappers' outputs that were reached.
  std::vector<std::function<void()>> actions_;
};

}  // namespace isograd::dist_autograd

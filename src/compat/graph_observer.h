#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <functional>
#include <map>
#include <vector>

#include "compat/autograd.h"

namespace isograd {

/// Looks into the autograd graph under a tensor. A use of a leaf is one edge along which the graph
/// sends the leaf a gradient. A leaf's uses are numbered in the order of the forward pass.
class GraphObserver {
 public:
  /// `root` need not have a graph. This keeps the graph alive.
  explicit GraphObserver(const at::Tensor& root);

  /// The dtype of each gradient that a node under the root's own receives.
  [[nodiscard]] std::vector<at::ScalarType> gradient_dtypes() const;
  [[nodiscard]] std::size_t count_uses(const at::Tensor& leaf) const;
  /// Has backward pass this use's term of the leaf's gradient, which may be undefined, to
  /// `observe`.
  void observe_use(const at::Tensor& leaf, std::size_t use,
                   std::function<void(const at::Tensor&)> observe) const;

 private:
  struct IncomingEdge {
    torch::autograd::Node* sender;
    std::size_t output;
  };

  [[nodiscard]] std::vector<IncomingEdge> uses_of(const at::Tensor& leaf) const;

  NodePtr root_;
  std::map<const torch::autograd::Node*, std::vector<IncomingEdge>> edges_by_receiver_;
};

}  // namespace isograd

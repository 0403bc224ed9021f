#pragma once

// Autograd's graph, for distributed autograd: walking it, adding nodes of our own to it, and
// running it from chosen edges. LibTorch has no public interface for any of these.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compat/autograd.h"

namespace isograd {

/// Where a gradient goes: one input of a node. `node` is null if nothing needs the gradient.
struct GraphEdge {
  NodePtr node;
  std::uint32_t input = 0;
};

using GraphEdges = std::vector<GraphEdge>;

/// The edge to the tensor's `grad_fn`, or to its accumulator if it is a leaf. Throws for some views
/// whose base has been changed in place.
GraphEdge gradient_edge_of(const at::Tensor& tensor);
/// As `gradient_edge_of`, but instead of throwing it returns an edge to a node that keeps the
/// error's message, for `deferred_error_at`.
GraphEdge gradient_edge_or_error(const at::Tensor& tensor);
/// The message of such a node, and nothing for any other. The engine would never run that node,
/// because it leads to no leaf, so whoever walks the graph must raise the error.
std::optional<std::string> deferred_error_at(const NodePtr& node);

/// Appends the edges along which `node` sends its results.
void append_next_edges(const NodePtr& node, GraphEdges& edges);
/// Replaces those edges, even if other nodes already lead to `node`. Not while a pass runs it.
void replace_next_edges(const NodePtr& node, const GraphEdges& edges);

/// What a node of our own does in a backward pass.
class BackwardFunction {
 public:
  virtual ~BackwardFunction() = default;
  /// Shown by `grad_fn` and in profiles.
  [[nodiscard]] virtual std::string name() const = 0;
  /// Takes a gradient for each of the node's inputs, and returns one for each of its next edges.
  /// Any may be undefined, and so are those left off the end. The node moves each result to the
  /// device that its edge expects.
  virtual std::vector<at::Tensor> backward(std::vector<at::Tensor> gradients) = 0;
};

/// A node with no inputs and no next edges yet.
NodePtr make_backward_node(std::unique_ptr<BackwardFunction> function);
/// Adds an input to `node`, and makes the node the `grad_fn` of `tensor`, which must not require
/// grad yet.
void set_grad_fn(const at::Tensor& tensor, const NodePtr& node);
/// Makes a node that the engine runs only when no ordinary node is ready on its thread, and returns
/// the edge to its one input, which takes gradients like `example`.
GraphEdge make_low_priority_node(std::unique_ptr<BackwardFunction> function, const GraphEdges& next,
                                 const at::Tensor& example);
/// Null unless one of the two functions above has made `node`.
BackwardFunction* backward_function_of(const NodePtr& node);

/// Runs a backward pass from `roots`, which get `seeds`, and returns the gradient that reaches each
/// of `wanted`. As in `autograd::grad`, it runs only the nodes that lead to one of those, and
/// leaves `.grad` alone.
std::vector<at::Tensor> compute_gradients(const GraphEdges& roots,
                                          const std::vector<at::Tensor>& seeds,
                                          const GraphEdges& wanted, bool retain_graph);
/// Makes the engine now, if this process has not used it yet.
void initialize_autograd_engine();

/// Whether `node` is an accumulator: the node that adds a leaf's gradient to its `.grad`.
bool is_accumulator(const NodePtr& node);
const at::Tensor& leaf_of_accumulator(const NodePtr& accumulator);
bool has_post_hooks(const NodePtr& node);
/// Runs the accumulator between its pre-hooks and its post-hooks, as the engine would. The hooks on
/// the leaf itself do not run, since `compute_gradients` has applied them.
void run_accumulator(const NodePtr& accumulator, at::Tensor gradient);
/// Adds `gradient` to `sum`, which may be undefined, by the rules for `leaf`'s `.grad`. The first
/// gradient is copied if anything else refers to it, or if it is laid out unlike the leaf.
void accumulate_like_grad(const at::Tensor& leaf, at::Tensor& sum, const at::Tensor& gradient);

}  // namespace isograd

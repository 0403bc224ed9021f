#include "compat/autograd_graph.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/basic_ops.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <utility>

namespace isograd {
namespace {

namespace autograd = torch::autograd;

autograd::edge_list engine_edges_of(const GraphEdges& edges) {
  autograd::edge_list converted;
  converted.reserve(edges.size());
  for (const GraphEdge& edge : edges) {
    converted.emplace_back(edge.node, edge.input);
  }
  return converted;
}

struct BackwardFunctionNode final : autograd::Node {
  explicit BackwardFunctionNode(std::unique_ptr<BackwardFunction> function)
      : function(std::move(function)) {}
  BackwardFunctionNode(std::unique_ptr<BackwardFunction> function, std::uint64_t sequence_number,
                       autograd::edge_list next)
      : Node(sequence_number, std::move(next)), function(std::move(function)) {}

  [[nodiscard]] std::string name() const override { return function->name(); }

  autograd::variable_list apply(autograd::variable_list&& inputs) override {
    autograd::variable_list results = function->backward(std::move(inputs));
    results.resize(num_outputs());
    for (std::size_t index = 0; index < results.size(); ++index) {
      if (const autograd::Edge& edge = next_edge(index);
          edge.is_valid() && results[index].defined()) {
        results[index] = results[index].to(edge.function->input_metadata(edge.input_nr).device());
      }
    }
    return results;
  }

  const std::unique_ptr<BackwardFunction> function;
};

}  // namespace

GraphEdge gradient_edge_of(const at::Tensor& tensor) {
  autograd::Edge edge = autograd::impl::gradient_edge(tensor);
  return {std::move(edge.function), edge.input_nr};
}

GraphEdge gradient_edge_or_error(const at::Tensor& tensor) {
  try {
    return gradient_edge_of(tensor);
  } catch (const c10::Error& error) {
    const NodePtr node = make_node<autograd::Error>(error.what_without_backtrace());
    return {node, node->add_input_metadata(tensor)};
  }
}

std::optional<std::string> deferred_error_at(const NodePtr& node) {
  const auto* error = dynamic_cast<const autograd::Error*>(node.get());
  return error != nullptr && error->num_outputs() == 0 ? std::optional(error->msg) : std::nullopt;
}

void append_next_edges(const NodePtr& node, GraphEdges& edges) {
  for (const autograd::Edge& edge : node->next_edges()) {
    edges.push_back({edge.function, edge.input_nr});
  }
}

void replace_next_edges(const NodePtr& node, const GraphEdges& edges) {
  // Not set_next_edges, which refuses a node that others lead to.
  node->next_edges() = engine_edges_of(edges);
}

NodePtr make_backward_node(std::unique_ptr<BackwardFunction> function) {
  return make_node<BackwardFunctionNode>(std::move(function));
}

void set_grad_fn(const at::Tensor& tensor, const NodePtr& node) {
  autograd::set_history(tensor, node);
}

GraphEdge make_low_priority_node(std::unique_ptr<BackwardFunction> function, const GraphEdges& next,
                                 const at::Tensor& example) {
  // Of the nodes that are ready, the engine takes the one with the highest sequence number.
  const NodePtr node =
      make_node<BackwardFunctionNode>(std::move(function), std::uint64_t{0}, engine_edges_of(next));
  return {node, node->add_input_metadata(example)};
}

BackwardFunction* backward_function_of(const NodePtr& node) {
  const auto* ours = dynamic_cast<const BackwardFunctionNode*>(node.get());
  return ours != nullptr ? ours->function.get() : nullptr;
}

std::vector<at::Tensor> compute_gradients(const GraphEdges& roots,
                                          const std::vector<at::Tensor>& seeds,
                                          const GraphEdges& wanted, bool retain_graph) {
  return autograd::Engine::get_default_engine().execute(
      engine_edges_of(roots), seeds, retain_graph, /*create_graph=*/false,
      /*accumulate_grad=*/false, engine_edges_of(wanted));
}

void initialize_autograd_engine() {
  autograd::Engine::get_default_engine();
}

bool is_accumulator(const NodePtr& node) {
  return dynamic_cast<const autograd::AccumulateGrad*>(node.get()) != nullptr;
}

const at::Tensor& leaf_of_accumulator(const NodePtr& accumulator) {
  return static_cast<const autograd::AccumulateGrad&>(*accumulator).variable;
}

bool has_post_hooks(const NodePtr& node) {
  return !node->post_hooks().empty();
}

void run_accumulator(const NodePtr& accumulator, at::Tensor gradient) {
  autograd::variable_list inputs;
  inputs.push_back(std::move(gradient));
  for (const auto& hook : accumulator->pre_hooks()) {
    inputs = (*hook)(inputs);
  }
  const autograd::variable_list outputs = (*accumulator)(autograd::variable_list(inputs));
  for (const auto& hook : accumulator->post_hooks()) {
    (*hook)(outputs, inputs);
  }
}

void accumulate_like_grad(const at::Tensor& leaf, at::Tensor& sum, const at::Tensor& gradient) {
  autograd::AccumulateGrad::accumulateGrad(leaf, sum, gradient, /*num_expected_refs=*/1,
                                           [&](at::Tensor&& fresh) { sum = std::move(fresh); });
}

}  // namespace isograd

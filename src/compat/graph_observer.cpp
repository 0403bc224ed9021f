#include "compat/graph_observer.h"

#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <cstdint>
#include <memory>

namespace isograd {

GraphObserver::GraphObserver(const at::Tensor& root) : root_(root.grad_fn()) {
  std::vector<torch::autograd::Node*> pending{root_.get()};
  while (!pending.empty()) {
    torch::autograd::Node* node = pending.back();
    pending.pop_back();
    for (std::size_t output = 0; node != nullptr && output < node->num_outputs(); ++output) {
      if (torch::autograd::Node* next = node->next_edge(output).function.get(); next != nullptr) {
        std::vector<IncomingEdge>& edges = edges_by_receiver_[next];
        if (edges.empty()) {
          pending.push_back(next);
        }
        edges.push_back({node, output});
      }
    }
  }
  for (auto& [receiver, edges] : edges_by_receiver_) {
    std::ranges::stable_sort(edges, {},
                             [](const IncomingEdge& edge) { return edge.sender->sequence_nr(); });
  }
}

std::vector<at::ScalarType> GraphObserver::gradient_dtypes() const {
  std::vector<at::ScalarType> dtypes;
  for (const auto& [receiver, edges] : edges_by_receiver_) {
    for (std::uint32_t input = 0; input < receiver->num_inputs(); ++input) {
      dtypes.push_back(receiver->input_metadata(input).dtype().toScalarType());
    }
  }
  return dtypes;
}

std::vector<GraphObserver::IncomingEdge> GraphObserver::uses_of(const at::Tensor& leaf) const {
  const NodePtr accumulator = torch::autograd::impl::try_get_grad_accumulator(leaf);
  const auto found = edges_by_receiver_.find(accumulator.get());
  return found != edges_by_receiver_.end() ? found->second : std::vector<IncomingEdge>();
}

std::size_t GraphObserver::count_uses(const at::Tensor& leaf) const {
  return uses_of(leaf).size();
}

void GraphObserver::observe_use(const at::Tensor& leaf, std::size_t use,
                                std::function<void(const at::Tensor&)> observe) const {
  using torch::autograd::variable_list;
  const IncomingEdge edge = uses_of(leaf).at(use);
  edge.sender->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [output = edge.output, observe = std::move(observe)](const variable_list& outputs,
                                                           const variable_list&) {
        observe(outputs[output]);
        return outputs;
      }));
}

}  // namespace isograd

#include "support/checkpoint.h"

#include <torch/autograd.h>
#include <torch/utils.h>

#include "device/autograd.h"

namespace isograd::testing {
namespace {

using Function = std::function<at::Tensor(const at::Tensor&)>;

struct Recompute : torch::autograd::Node {
  Recompute(Function function, const at::Tensor& input)
      : Node(torch::autograd::collect_next_edges(input)),
        function(std::move(function)),
        input(input.detach()) {}

  // NOLINTNEXTLINE(cppcoreguidelines-rvalue-reference-param-not-moved)
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override {
    const torch::AutoGradMode grad_mode(true);
    const at::Tensor leaf = input.detach().requires_grad_();
    function(leaf).backward(gradients[0]);
    return {leaf.grad()};
  }

  Function function;
  at::Tensor input;
};

template <typename Pointer>
struct MakeNode;
template <typename Node>
struct MakeNode<std::shared_ptr<Node>> {
  static auto of(const Function& f, const at::Tensor& x) {
    return std::make_shared<Recompute>(f, x);
  }
};
template <typename Node>
struct MakeNode<c10::intrusive_ptr<Node>> {
  static auto of(const Function& f, const at::Tensor& x) {
    return c10::make_intrusive<Recompute>(f, x);
  }
};

}  // namespace

at::Tensor reentrant_checkpoint(const Function& function, const at::Tensor& input) {
  const at::Tensor leaf = input.requires_grad() ? input : input.detach().requires_grad_();
  at::Tensor output = function(leaf).detach();
  torch::autograd::create_gradient_edge(output, MakeNode<NodePtr>::of(function, leaf));
  return output;
}

}  // namespace isograd::testing

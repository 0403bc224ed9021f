#include "support/checkpoint.h"

#include <torch/autograd.h>
#include <torch/utils.h>

#include "compat/autograd.h"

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

}  // namespace

at::Tensor reentrant_checkpoint(const Function& function, const at::Tensor& input) {
  const at::Tensor leaf = input.requires_grad() ? input : input.detach().requires_grad_();
  at::Tensor output = function(leaf).detach();
  torch::autograd::create_gradient_edge(output, make_node<Recompute>(function, leaf));
  return output;
}

}  // namespace isograd::testing

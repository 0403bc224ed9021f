#include "compat/autograd.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <memory>
#include <utility>

namespace isograd {
namespace {

namespace autograd = torch::autograd;

struct BeforeNode : autograd::FunctionPreHook {
  explicit BeforeNode(std::function<void()> action) : action(std::move(action)) {}
  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    action();
    return gradients;
  }

  const std::function<void()> action;
};

struct WhenReached final : BeforeNode {
  using BeforeNode::BeforeNode;
  autograd::variable_list operator()(const autograd::variable_list& gradients) override {
    // A pass that wants only some gradients lists the nodes that it needs.
    const auto* needed = autograd::get_current_graph_task_exec_info();
    return needed != nullptr && needed->empty() ? BeforeNode::operator()(gradients) : gradients;
  }
};

/// Runs once, although a retained graph keeps the hook.
struct AfterNode final : autograd::FunctionPostHook {
  explicit AfterNode(std::function<void()> action) : action(std::move(action)) {}
  autograd::variable_list operator()(const autograd::variable_list& outputs,
                                     const autograd::variable_list& /*inputs*/) override {
    if (const auto once = std::exchange(action, nullptr)) {
      once();
    }
    return outputs;
  }

  std::function<void()> action;
};

}  // namespace

int current_task() {
  return autograd::get_current_graph_task_id();
}

void at_end_of_task(std::function<void()> callback) {
  autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

bool defer_to_enclosing_task(std::function<void()> action) {
  const NodePtr enclosing = autograd::get_current_node();
  if (enclosing) {
    enclosing->add_post_hook(std::make_unique<AfterNode>(std::move(action)));
  }
  return static_cast<bool>(enclosing);
}

std::uint64_t next_node_number() {
  return at::sequence_number::peek();
}

std::optional<std::uint64_t> node_number_of(const at::Tensor& tensor) {
  const auto& node = tensor.grad_fn();
  return node ? std::optional(node->sequence_nr()) : std::nullopt;
}

void before_node(const at::Tensor& tensor, std::function<void()> action) {
  tensor.grad_fn()->add_pre_hook(std::make_unique<BeforeNode>(std::move(action)));
}

void when_backward_reaches(const at::Tensor& tensor, std::function<void()> action) {
  tensor.grad_fn()->add_pre_hook(std::make_unique<WhenReached>(std::move(action)));
}

std::vector<std::function<void()>> actions_at(autograd::Node& node) {
  std::vector<std::function<void()>> actions;
  for (const auto& hook : node.pre_hooks()) {
    if (const auto* ours = dynamic_cast<const WhenReached*>(hook.get())) {
      actions.push_back(ours->action);
    }
  }
  return actions;
}

}  // namespace isograd

#include "dist_autograd/accumulation.h"

#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <condition_variable>
#include <unordered_set>

#include "gradients/reducer.h"

namespace isograd::dist_autograd {
namespace {

namespace autograd = torch::autograd;

const at::Tensor& leaf_of(const autograd::Edge& edge) {
  return static_cast<const autograd::AccumulateGrad&>(*edge.function).variable;
}

bool has_listener(const autograd::Edge& edge) {
  return !edge.function->post_hooks().empty();
}

at::Tensor gradient_of(const at::Tensor& leaf, const Gradients& gradients) {
  const auto found = gradients.find(leaf);
  return found == gradients.end() ? at::Tensor() : found->value();
}

/// The leaves whose `.grad` has a stand-in.
struct SwappedLeaves {
  std::mutex mutex;
  std::condition_variable released;
  std::unordered_set<const c10::TensorImpl*> leaves;
} swapped;

}  // namespace

InPlaceOfGrad::InPlaceOfGrad(std::vector<at::Tensor> leaves, const Gradients& gradients)
    : leaves_(std::move(leaves)) {
  displaced_.reserve(leaves_.size());
  {
    std::unique_lock lock(swapped.mutex);
    swapped.released.wait(lock, [&] {
      return std::ranges::none_of(leaves_, [](const at::Tensor& leaf) {
        return swapped.leaves.contains(leaf.unsafeGetTensorImpl());
      });
    });
    for (const at::Tensor& leaf : leaves_) {
      swapped.leaves.insert(leaf.unsafeGetTensorImpl());
    }
  }
  for (const at::Tensor& leaf : leaves_) {
    displaced_.push_back(std::exchange(leaf.mutable_grad(), gradient_of(leaf, gradients)));
  }
}

InPlaceOfGrad::~InPlaceOfGrad() {
  // Backwards, since a leaf may be there twice.
  for (std::size_t index = leaves_.size(); index-- > 0;) {
    leaves_[index].mutable_grad() = std::move(displaced_[index]);
  }
  const std::scoped_lock lock(swapped.mutex);
  for (const at::Tensor& leaf : leaves_) {
    swapped.leaves.erase(leaf.unsafeGetTensorImpl());
  }
  swapped.released.notify_all();
}

void InPlaceOfGrad::read_into(Gradients& gradients) const {
  for (const at::Tensor& leaf : leaves_) {
    if (leaf.grad().defined()) {
      gradients.insert_or_assign(leaf, leaf.grad());
    } else {
      std::ignore = gradients.erase(leaf);
    }
  }
}

void Accumulation::reach(const NodePtr& node) {
  if (dynamic_cast<const autograd::AccumulateGrad*>(node.get()) != nullptr) {
    leaves_.emplace_back(node, 0);
  }
  std::ranges::move(actions_at(*node), std::back_inserter(actions_));
}

std::vector<at::Tensor> Accumulation::watched() const {
  std::vector<at::Tensor> leaves;
  std::unordered_set<const c10::TensorImpl*> reached;
  for (const autograd::Edge& edge : leaves_) {
    if (has_listener(edge)) {
      leaves.push_back(leaf_of(edge));
      reached.insert(leaves.back().unsafeGetTensorImpl());
    }
  }
  if (leaves.empty() && actions_.empty()) {
    return {};
  }
  const auto is_reached = [&](const at::Tensor& parameter) {
    return reached.contains(parameter.unsafeGetTensorImpl());
  };
  for (const auto& listener : Enrolment::listeners()) {
    const auto* reducer = dynamic_cast<const Reducer*>(listener.get());
    if (reducer != nullptr && !reducer->is_sharded()) {
      leaves.insert(leaves.end(), reducer->parameters().begin(), reducer->parameters().end());
    } else if (reducer != nullptr && std::ranges::any_of(reducer->parameters(), is_reached)) {
      throw UsageError(
          "A distributed backward pass has reached a model with sharded gradients, which a context "
          "cannot hold. Wrap that model without a sharded optimizer.");
    }
  }
  return leaves;
}

void Accumulation::replay(std::vector<at::Tensor>& gradients) const {
  const c10::AutoGradMode grad_mode(true);
  const at::Tensor token = at::zeros({}).requires_grad_().clone();
  before_node(token, [&] {
    for (const auto& action : actions_) {
      action();
    }
    for (std::size_t index = 0; index < leaves_.size(); ++index) {
      if (has_listener(leaves_[index])) {
        autograd::Node& accumulator = *leaves_[index].function;
        autograd::variable_list inputs;
        inputs.push_back(std::move(gradients[index]));
        for (const auto& hook : accumulator.pre_hooks()) {
          inputs = (*hook)(inputs);
        }
        const autograd::variable_list outputs = accumulator(autograd::variable_list(inputs));
        for (const auto& hook : accumulator.post_hooks()) {
          (*hook)(outputs, inputs);
        }
      }
    }
  });
  token.backward();
}

void Accumulation::add(LocalContext& local_context, std::vector<at::Tensor> gradients) {
  Gradients sums = local_context.gradients();
  if (std::vector<at::Tensor> leaves = watched(); !leaves.empty()) {
    const InPlaceOfGrad stand_ins(std::move(leaves), sums);
    replay(gradients);
    stand_ins.read_into(sums);
  }
  const c10::NoGradGuard no_grad;
  for (std::size_t index = 0; index < leaves_.size(); ++index) {
    if (gradients[index].defined()) {
      const at::Tensor& leaf = leaf_of(leaves_[index]);
      at::Tensor sum = gradient_of(leaf, sums);
      // It copies a gradient that something else shares, or that is laid out unlike the leaf.
      autograd::AccumulateGrad::accumulateGrad(leaf, sum, gradients[index], /*num_expected_refs=*/1,
                                               [&](at::Tensor&& fresh) { sum = std::move(fresh); });
      sums.insert_or_assign(leaf, sum);
    }
  }
  local_context.set_gradients(sums);
}

void Accumulation::abandon() const {
  if (std::vector<at::Tensor> leaves = watched(); !leaves.empty()) {
    const InPlaceOfGrad stand_ins(std::move(leaves), Gradients());
    Enrolment::abort_all();
  }
}

}  // namespace isograd::dist_autograd

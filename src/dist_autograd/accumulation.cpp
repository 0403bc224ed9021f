#include "dist_autograd/accumulation.h"

#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <condition_variable>
#include <unordered_set>

#include "compat/tensor.h"
#include "gradients/reducer.h"

namespace isograd::dist_autograd {
namespace {

at::Tensor gradient_of(const at::Tensor& leaf, const Gradients& gradients) {
  const auto found = gradients.find(leaf);
  return found == gradients.end() ? at::Tensor() : found->value();
}

/// The leaves that some `InPlaceOfGrad` holds.
struct SwappedLeaves {
  std::mutex mutex;
  std::condition_variable released;
  std::unordered_set<TensorId> leaves;
} swapped;

}  // namespace

InPlaceOfGrad::InPlaceOfGrad(std::vector<at::Tensor> leaves, const Gradients& gradients)
    : leaves_(std::move(leaves)) {
  displaced_.reserve(leaves_.size());
  {
    std::unique_lock lock(swapped.mutex);
    swapped.released.wait(lock, [&] {
      return std::ranges::none_of(
          leaves_, [](const at::Tensor& leaf) { return swapped.leaves.contains(id_of(leaf)); });
    });
    for (const at::Tensor& leaf : leaves_) {
      swapped.leaves.insert(id_of(leaf));
    }
  }
  for (const at::Tensor& leaf : leaves_) {
    displaced_.push_back(std::exchange(leaf.mutable_grad(), gradient_of(leaf, gradients)));
  }
}

InPlaceOfGrad::~InPlaceOfGrad() {
  // In reverse order, so that a leaf which is listed twice gets its original `.grad` back.
  for (std::size_t index = leaves_.size(); index-- > 0;) {
    leaves_[index].mutable_grad() = std::move(displaced_[index]);
  }
  const std::scoped_lock lock(swapped.mutex);
  for (const at::Tensor& leaf : leaves_) {
    swapped.leaves.erase(id_of(leaf));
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
  if (is_accumulator(node)) {
    leaves_.push_back({node, 0});
  }
  std::ranges::move(actions_at(*node), std::back_inserter(actions_));
}

std::vector<at::Tensor> Accumulation::watched() const {
  std::vector<at::Tensor> leaves;
  std::unordered_set<TensorId> reached;
  for (const GraphEdge& edge : leaves_) {
    if (has_post_hooks(edge.node)) {
      leaves.push_back(leaf_of_accumulator(edge.node));
      reached.insert(id_of(leaves.back()));
    }
  }
  if (leaves.empty() && actions_.empty()) {
    return {};
  }
  const auto is_reached = [&](const at::Tensor& parameter) {
    return reached.contains(id_of(parameter));
  };
  for (const auto& participant : Step::automatic()->participants()) {
    const auto& reducer = dynamic_cast<const Reducer&>(*participant);
    if (!reducer.is_sharded()) {
      leaves.insert(leaves.end(), reducer.parameters().begin(), reducer.parameters().end());
    } else if (std::ranges::any_of(reducer.parameters(), is_reached)) {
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
      if (has_post_hooks(leaves_[index].node)) {
        run_accumulator(leaves_[index].node, std::move(gradients[index]));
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
      const at::Tensor& leaf = leaf_of_accumulator(leaves_[index].node);
      at::Tensor sum = gradient_of(leaf, sums);
      accumulate_like_grad(leaf, sum, gradients[index]);
      sums.insert_or_assign(leaf, sum);
    }
  }
  local_context.set_gradients(sums);
}

void Accumulation::abandon() const {
  if (std::vector<at::Tensor> leaves = watched(); !leaves.empty()) {
    const InPlaceOfGrad stand_ins(std::move(leaves), Gradients());
    Step::automatic()->abort_all();
  }
}

}  // namespace isograd::dist_autograd

#include "compat/autograd.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/csrc/autograd/autograd.h>

#include <memory>
#include <stdexcept>
#include <string>

namespace isograd::testing {
namespace {

using ::testing::ElementsAre;

at::Tensor new_leaf() {
  return at::ones({2}).requires_grad_();
}

TEST(AutogradTask, HasAnIdOfItsOwnOnlyWhileItRuns) {
  const at::Tensor loss = new_leaf().sum();
  std::vector<int> tasks;
  before_node(loss, [&] { tasks.push_back(current_task()); });
  loss.backward({}, /*retain_graph=*/true);
  loss.backward();
  ASSERT_EQ(tasks.size(), 2U);
  EXPECT_NE(tasks[0], kNoTask);
  EXPECT_NE(tasks[0], tasks[1]);
  EXPECT_EQ(current_task(), kNoTask);
}

TEST(AutogradTask, RunsItsCallbackAfterTheLastGradient) {
  const at::Tensor leaf = new_leaf();
  const at::Tensor loss = leaf.sum();
  bool had_gradient = false;
  before_node(loss, [&] { at_end_of_task([&] { had_gradient = leaf.grad().defined(); }); });
  loss.backward();
  EXPECT_TRUE(had_gradient);
}

TEST(AutogradTask, DestroysItsCallbackUnrunIfItThrows) {
  const at::Tensor loss = new_leaf().sum();
  const auto runs = std::make_shared<int>(0);
  before_node(loss, [&] {
    at_end_of_task([runs] { ++*runs; });
    throw std::runtime_error("backward failed");
  });
  EXPECT_ANY_THROW(loss.backward());
  EXPECT_EQ(*runs, 0);
  EXPECT_EQ(runs.use_count(), 1);
}

TEST(AutogradTask, CanDeferFromANestedTaskToTheOutermost) {
  const at::Tensor inner = new_leaf().sum();
  const at::Tensor outer = new_leaf().sum();
  std::vector<std::string> events;
  std::function<void()> finish = [&] {
    const bool deferred = defer_to_enclosing_task([&] { at_end_of_task(finish); });
    events.emplace_back(deferred ? "deferred" : "outermost");
  };
  before_node(inner, [&] { at_end_of_task(finish); });
  before_node(outer, [&] {
    inner.backward();
    events.emplace_back("nested task ended");
  });
  outer.backward();
  EXPECT_THAT(events, ElementsAre("deferred", "nested task ended", "outermost"));
}

TEST(AutogradNode, IsNumberedAsItIsMadeAndRunsInReverse) {
  const at::Tensor leaf = new_leaf();
  const std::uint64_t first = next_node_number();
  const std::vector<at::Tensor> branches{leaf.sin(), leaf.cos(), leaf.exp()};
  std::vector<std::uint64_t> order;
  for (const at::Tensor& branch : branches) {
    before_node(branch, [&] { order.push_back(node_number_of(branch).value()); });
  }
  at::stack({branches[1], branches[2], branches[0]}).sum().backward();
  EXPECT_THAT(order, ElementsAre(first + 2, first + 1, first));
  EXPECT_FALSE(node_number_of(leaf).has_value());
}

TEST(AutogradNode, CanTellAFullBackwardPassFromAPartialOne) {
  const at::Tensor leaf = new_leaf();
  const at::Tensor loss = leaf.sum();
  int passes = 0;
  int full_passes = 0;
  before_node(loss, [&] { ++passes; });
  when_backward_reaches(loss, [&] { ++full_passes; });

  torch::autograd::grad({loss}, {leaf}, {}, /*retain_graph=*/true);
  torch::autograd::backward({loss}, {}, /*retain_graph=*/true, /*create_graph=*/false, {leaf});
  EXPECT_EQ(passes, 2);
  EXPECT_EQ(full_passes, 0);
  loss.backward();
  EXPECT_EQ(full_passes, 1);

  for (const auto& action : actions_at(*loss.grad_fn())) {
    action();
  }
  EXPECT_EQ(passes, 3);
  EXPECT_EQ(full_passes, 2);
}

struct DoublingNode final : torch::autograd::Node {
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override {
    return {gradients[0] * 2};
  }
};

TEST(AutogradNode, CanBeOneOfOurOwn) {
  const at::Tensor leaf = new_leaf();
  at::Tensor output = at::zeros({2});
  const NodePtr node = make_node<DoublingNode>();
  node->add_next_edge(torch::autograd::impl::gradient_edge(leaf));
  torch::autograd::create_gradient_edge(output, node);
  output.sum().backward();
  EXPECT_TRUE(leaf.grad().equal(at::full({2}, 2.0F)));
}

}  // namespace
}  // namespace isograd::testing

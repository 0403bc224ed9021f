#include "compat/autograd_graph.h"

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "compat/gradient_hooks.h"

namespace isograd {
namespace {

using EventLog = std::vector<std::string>;

/// Logs its name, and returns fixed gradients.
struct LoggingBackward final : BackwardFunction {
  LoggingBackward(std::string label, EventLog& log, std::vector<at::Tensor> results = {})
      : label(std::move(label)), log(log), results(std::move(results)) {}

  [[nodiscard]] std::string name() const override { return label; }
  std::vector<at::Tensor> backward(std::vector<at::Tensor> gradients) override {
    log.push_back(label);
    received = std::move(gradients);
    return results;
  }

  std::string label;
  EventLog& log;
  std::vector<at::Tensor> results;
  std::vector<at::Tensor> received;
};

at::Tensor scalar_leaf(double value) {
  return at::full({}, value).requires_grad_();
}

TEST(AutogradGraph, EdgesLeadFromAResultToItsLeaves) {
  const at::Tensor leaf = scalar_leaf(2);
  const GraphEdge product = gradient_edge_of(leaf * at::ones({}));
  EXPECT_FALSE(is_accumulator(product.node));
  EXPECT_EQ(backward_function_of(product.node), nullptr);
  GraphEdges next;
  append_next_edges(product.node, next);
  ASSERT_EQ(next.size(), 2U);
  ASSERT_TRUE(is_accumulator(next[0].node));
  EXPECT_TRUE(leaf_of_accumulator(next[0].node).is_same(leaf));
  EXPECT_EQ(next[1].node.get(), nullptr);
}

TEST(AutogradGraph, KeepsTheErrorOfAViewWhoseBaseHasChanged) {
  const at::Tensor base = at::ones({2}).requires_grad_().clone();
  const at::Tensor view = base.unbind()[0];
  EXPECT_FALSE(deferred_error_at(gradient_edge_or_error(view).node));
  base.mul_(2);
  EXPECT_THROW(gradient_edge_of(view), c10::Error);
  EXPECT_THAT(deferred_error_at(gradient_edge_or_error(view).node).value_or(""),
              ::testing::HasSubstr("modified inplace"));
}

TEST(AutogradGraph, ComputingGradientsRunsALeafsHooksButLeavesItsGrad) {
  const at::Tensor leaf = scalar_leaf(2);
  leaf.register_hook([](const at::Tensor& gradient) { return gradient * 10; });
  const auto gradients = compute_gradients({gradient_edge_of(leaf * 3)}, {at::ones({})},
                                           {gradient_edge_of(leaf)}, /*retain_graph=*/false);
  EXPECT_EQ(gradients.at(0).item<float>(), 30);
  EXPECT_FALSE(leaf.grad().defined());
}

TEST(AutogradGraph, ANodeRunsOnlyOnceAnEdgeAddedLaterLeadsToSomethingWanted) {
  EventLog log;
  const NodePtr node = make_backward_node(std::make_unique<LoggingBackward>("ours", log));
  const at::Tensor unused = at::ones({});
  const at::Tensor used = at::ones({});
  set_grad_fn(unused, node);
  set_grad_fn(used, node);
  EXPECT_EQ(used.grad_fn()->name(), "ours");
  const GraphEdge root = gradient_edge_of(used * 3);
  const at::Tensor one = at::ones({});
  const GraphEdge end =
      make_low_priority_node(std::make_unique<LoggingBackward>("end", log), {}, one);

  compute_gradients({root, end}, {one, one}, {end}, /*retain_graph=*/true);
  EXPECT_EQ(log, EventLog());

  replace_next_edges(node, {end});
  compute_gradients({root, end}, {one, one}, {end}, /*retain_graph=*/false);
  ASSERT_EQ(log, EventLog{"ours"});
  const auto& received = static_cast<LoggingBackward*>(backward_function_of(node))->received;
  EXPECT_FALSE(received.at(0).defined());
  EXPECT_EQ(received.at(1).item<float>(), 3);
}

TEST(AutogradGraph, ALowPriorityNodeRunsAfterOlderOnesThatAreReady) {
  EventLog log;
  const at::Tensor leaf = scalar_leaf(2);
  const at::Tensor one = at::ones({});
  // A thread's very first node has the lowest number too, so the logged one is the second.
  const at::Tensor result = leaf * 3 * 4;
  before_node(result, [&] { log.emplace_back("ordinary"); });
  const GraphEdge low =
      make_low_priority_node(std::make_unique<LoggingBackward>("low", log, std::vector{one * 100}),
                             {gradient_edge_of(leaf)}, one);
  const auto gradients = compute_gradients({low, gradient_edge_of(result)}, {one, one},
                                           {gradient_edge_of(leaf)}, /*retain_graph=*/false);
  EXPECT_EQ(log, (EventLog{"ordinary", "low"}));
  EXPECT_EQ(gradients.at(0).item<float>(), 112);
}

TEST(AutogradGraph, AnAccumulatorRunsBetweenItsHooks) {
  struct : GradientListener {
    void before_gradient(std::size_t /*parameter*/, const at::Tensor& /*gradient*/) override {
      had_grad.push_back(leaf.grad().defined());
    }
    void after_gradient(std::size_t /*parameter*/) override {
      had_grad.push_back(leaf.grad().defined());
    }
    at::Tensor leaf = scalar_leaf(2);
    std::vector<bool> had_grad;
  } listener;
  const NodePtr accumulator = gradient_edge_of(listener.leaf).node;
  EXPECT_FALSE(has_post_hooks(accumulator));
  const GradientHooks hooks({listener.leaf}, listener);
  EXPECT_TRUE(has_post_hooks(accumulator));

  const c10::NoGradGuard no_grad;
  run_accumulator(accumulator, at::full({}, 5.0));
  EXPECT_EQ(listener.had_grad, (std::vector{false, true}));
  EXPECT_EQ(listener.leaf.grad().item<float>(), 5);
}

TEST(AutogradGraph, AccumulationCopiesAFirstGradientOnlyIfItIsShared) {
  const at::Tensor leaf = at::zeros({2}).requires_grad_();
  const c10::NoGradGuard no_grad;
  const at::Tensor alone = at::ones({2});
  at::Tensor sum;
  accumulate_like_grad(leaf, sum, alone);
  EXPECT_EQ(sum.const_data_ptr(), alone.const_data_ptr());

  const std::vector<at::Tensor> shared(2, at::ones({2}));
  sum.reset();
  accumulate_like_grad(leaf, sum, shared[0]);
  accumulate_like_grad(leaf, sum, shared[0]);
  EXPECT_TRUE(sum.equal(at::full({2}, 2.0)));
  EXPECT_TRUE(shared[1].equal(at::ones({2})));
  EXPECT_FALSE(leaf.grad().defined());
}

}  // namespace
}  // namespace isograd

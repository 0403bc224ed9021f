#include "compat/gradient_hooks.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <optional>
#include <string>

namespace isograd::testing {
namespace {

/// Notes each call, and whether the parameter had a gradient at that moment.
struct CallLog final : GradientListener {
  void before_gradient(std::size_t /*parameter*/, const at::Tensor& /*gradient*/) override {
    calls.emplace_back(weight.grad().defined() ? "before, set" : "before, unset");
  }
  void after_gradient(std::size_t /*parameter*/) override {
    calls.emplace_back(weight.grad().defined() ? "after, set" : "after, unset");
  }

  at::Tensor weight = at::ones({2}).requires_grad_();
  std::vector<std::string> calls;
};

void expect_one_accumulation(CallLog& log) {
  (log.weight.sin() + log.weight.cos()).sum().backward();
  EXPECT_THAT(log.calls, ::testing::ElementsAre("before, unset", "after, set"));
}

TEST(GradientHooks, RunOnceAroundTheAccumulationUntilTheyAreDestroyed) {
  CallLog log;
  std::optional<GradientHooks> hooks(std::in_place, std::vector{log.weight}, log);
  expect_one_accumulation(log);
  const at::Tensor loss = log.weight.sum();
  hooks.reset();
  loss.backward();
  EXPECT_EQ(log.calls.size(), 2U);
}

TEST(GradientHooks, StayOnAParameterThatIsUnfrozenLater) {
  CallLog log;
  log.weight.set_requires_grad(false);
  const GradientHooks hooks({log.weight}, log);
  EXPECT_FALSE(log.weight.requires_grad());
  log.weight.set_requires_grad(true);
  expect_one_accumulation(log);
}

TEST(GradientHooks, MoveToTheNewAccumulatorAfterAChangeOfDtype) {
  CallLog log;
  const GradientHooks hooks({log.weight}, log);
  log.weight.set_data(at::ones({2}, at::kDouble));
  expect_one_accumulation(log);
}

TEST(GradientHooks, CanBeRefreshedAfterAUserHasAddedAHook) {
  CallLog log;
  GradientHooks hooks({log.weight}, log);
  log.weight.register_hook([](const at::Tensor& gradient) { return gradient * 0; });
  log.weight.set_data(at::ones({2}, at::kDouble));
  hooks.refresh();
  expect_one_accumulation(log);
  EXPECT_EQ(log.weight.grad().abs().sum().item<double>(), 0);
}

TEST(GradientHooks, FollowAResizeThroughData) {
  CallLog log;
  GradientHooks hooks({log.weight}, log);
  log.weight.set_data(at::ones({5}));
  hooks.follow_shapes();
  expect_one_accumulation(log);
  EXPECT_EQ(log.weight.grad().numel(), 5);
}

}  // namespace
}  // namespace isograd::testing

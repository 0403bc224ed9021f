#include "compat/module.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace isograd::testing {
namespace {

TEST(OwnParameters, AreThoseOfTheModuleItselfInOrder) {
  torch::nn::Module root;
  const at::Tensor weight = root.register_parameter("weight", at::ones({1}));
  root.register_parameter("bias", {}, /*requires_grad=*/false);
  root.register_buffer("count", at::ones({1}));
  root.register_module("child", std::make_shared<torch::nn::Module>())
      ->register_parameter("inner", at::ones({1}));

  EXPECT_THAT(own_parameters(root).keys(), ::testing::ElementsAre("weight", "bias"));
  EXPECT_TRUE(own_parameters(root)["weight"].is_same(weight));
}

}  // namespace
}  // namespace isograd::testing

#include "compat/transforms.h"

#include <ATen/ATen.h>
#include <ATen/functorch/DynamicLayer.h>
#include <gtest/gtest.h>

namespace isograd::testing {
namespace {

namespace functorch = at::functorch;

TEST(Transforms, WrapNewTensorsUnlessTheyAreOff) {
  functorch::initAndPushDynamicLayer(functorch::TransformType::Grad, std::nullopt, std::nullopt,
                                     /*prev_grad_mode=*/true);
  const at::Tensor wrapped = at::ones({2});
  EXPECT_EQ(layers_of(wrapped).size(), 2U);
  {
    const TransformsOff plain;
    EXPECT_EQ(layers_of(at::ones({2})).size(), 1U);
  }
  functorch::popDynamicLayerAndDeleteMetadata();
}

TEST(Transforms, ABatchedTensorHasItsValuesAsALayer) {
  const at::Tensor values = at::ones({3, 2});
  EXPECT_TRUE(layers_of(functorch::makeBatched(values, 0, 1)).back().is_same(values));
}

}  // namespace
}  // namespace isograd::testing

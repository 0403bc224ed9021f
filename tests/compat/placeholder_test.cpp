#include "compat/placeholder.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "compat/storage.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

at::Tensor new_placeholder() {
  return make_placeholder(
      sealed_storage(16, c10::kCPU, std::make_shared<StorageOwner>(), "a placeholder"),
      at::dtype(at::kFloat), {4});
}

/// Returns whether the kernel runs above autograd, which disables itself for the kernels below it.
at::Tensor report_autograd(const at::Tensor& /*tensor*/) {
  return at::full(
      {}, !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality));
}

TEST(Placeholder, IsRecognisedThroughViews) {
  EXPECT_TRUE(is_placeholder(new_placeholder()));
  EXPECT_TRUE(is_placeholder(new_placeholder().view({2, 2})));
  EXPECT_TRUE(is_placeholder(new_placeholder().detach()));
  EXPECT_FALSE(is_placeholder(at::ones({4})));
  EXPECT_FALSE(is_placeholder({}));
}

TEST(Placeholder, HasOnlyTheOperatorsThatAreRegisteredForIt) {
  const auto take_sine = [] { std::ignore = new_placeholder().sin(); };
  {
    torch::Library kernels = placeholder_kernels();
    kernels.impl("sin", report_autograd);
    EXPECT_TRUE(new_placeholder().sin().item<bool>());
    EXPECT_TRUE(at::zeros({4}).sin().equal(at::zeros({4})));
  }
  EXPECT_THAT(error_of<c10::Error>(take_sine), ::testing::HasSubstr("a placeholder"));
}

}  // namespace
}  // namespace isograd::testing

#include "compat/leaf_dtype.h"

#include <ATen/ATen.h>

#include "support/ranks.h"

namespace isograd::testing {
namespace {

TEST(LeafDtype, ChangesWhileTheAccumulatorStays) {
  fork_ranks({1}, [](int) {
    const at::Tensor leaf = at::ones({2}).requires_grad_();
    const at::Tensor view = leaf.detach();
    const auto accumulator = torch::autograd::impl::grad_accumulator(leaf);
    set_storage_and_dtype(leaf, at::full({2}, 3, at::kBFloat16).storage(), at::kBFloat16);
    EXPECT_EQ(torch::autograd::impl::grad_accumulator(leaf), accumulator);
    EXPECT_TRUE(view.equal(at::ones({2})));

    (leaf * leaf).sum().backward();
    EXPECT_EQ(leaf.grad().scalar_type(), at::kFloat);
    leaf.mutable_grad().reset();
    update_gradient_dtype(leaf);
    (leaf * leaf).sum().backward();
    EXPECT_EQ(leaf.grad().scalar_type(), at::kBFloat16);
    EXPECT_EQ(leaf.grad()[1].item<float>(), 6);
  });
}

}  // namespace
}  // namespace isograd::testing

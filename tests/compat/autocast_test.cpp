#include "compat/autocast.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/ones.h>

#include "support/ranks.h"

namespace isograd::testing {
namespace {

TEST(AutocastOffGuard, SuspendsAutocastWhileItLives) {
  fork_ranks({1}, [](int) {
    const at::Tensor matrix = at::ones({2, 2});
    at::autocast::set_autocast_enabled(at::kCPU, true);
    {
      const AutocastOffGuard no_autocast;
      EXPECT_EQ(matrix.mm(matrix).scalar_type(), at::kFloat);
    }
    EXPECT_EQ(matrix.mm(matrix).scalar_type(), at::kBFloat16);
  });
}

TEST(ClearAutocastCache, FreesTheCopyOfAWeight) {
  fork_ranks({1}, [](int) {
    const at::Tensor weight = at::ones({2}).requires_grad_();
    at::autocast::set_autocast_enabled(at::kCPU, true);
    const at::Tensor copy = at::autocast::cached_cast(at::kBFloat16, weight, at::kCPU);
    EXPECT_EQ(copy.use_count(), 2U);
    clear_autocast_cache();
    EXPECT_EQ(copy.use_count(), 1U);
  });
}

}  // namespace
}  // namespace isograd::testing

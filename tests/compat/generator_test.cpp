#include "compat/generator.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace isograd::testing {
namespace {

at::Tensor permutation_for(std::uint64_t seed) {
  return at::randperm(32, make_cpu_generator(seed), at::kLong);
}

TEST(CpuGenerator, DependsOnlyOnTheLow32BitsOfItsSeed) {
  EXPECT_TRUE(permutation_for(1).equal(permutation_for(1 + (std::uint64_t{1} << 32))));
  EXPECT_FALSE(permutation_for(1).equal(permutation_for(2)));
}

TEST(CpuGenerator, LeavesTheDefaultOneAlone) {
  const at::Generator shared = at::globalContext().defaultGenerator(c10::kCPU);
  const at::Tensor state = shared.get_state();
  permutation_for(1);
  EXPECT_TRUE(shared.get_state().equal(state));
}

}  // namespace
}  // namespace isograd::testing

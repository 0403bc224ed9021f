#include "device/tensors.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

namespace isograd {
namespace {

TEST(CopyValues, PastTheCacheTakesAnyAlignmentAndLength) {
  const at::Tensor source = at::arange(1, 101, at::kByte);
  for (const std::int64_t start : {0, 1, 16}) {
    for (const std::int64_t length : {1, 15, 16, 17, 70}) {
      const at::Tensor target = at::zeros_like(source);
      const at::Tensor expected = at::zeros_like(source);
      expected.narrow(0, start, length).copy_(source.narrow(0, 3, length));
      copy_values(target.narrow(0, start, length), source.narrow(0, 3, length), NextRead::Late);
      EXPECT_TRUE(target.equal(expected)) << length << " bytes at " << start;
    }
  }
}

}  // namespace
}  // namespace isograd

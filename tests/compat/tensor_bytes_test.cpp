#include "compat/tensor_bytes.h"

#include <ATen/ops/empty.h>
#include <gtest/gtest.h>

#include <cstdint>
#include <utility>

namespace isograd {
namespace {

TEST(TensorBytes, CountGapsAndOverlaps) {
  EXPECT_EQ(bytes_if_contiguous({2, 3}, 4), 24U);
  EXPECT_EQ(bytes_spanned({2, 3}, {1, 2}, 4), 24U);
  EXPECT_EQ(bytes_spanned({2, 3}, {10, 1}, 4), 52U);
  EXPECT_EQ(bytes_spanned({2, 3}, {0, 1}, 4), 12U);
  EXPECT_EQ(bytes_spanned({0, 3}, {10, 1}, 4), 0U);
}

TEST(TensorBytes, ThrowInsteadOfWrappingAround) {
  constexpr std::int64_t kHuge = std::int64_t{1} << 62;
  EXPECT_THROW(bytes_if_contiguous({kHuge, 4}, 4), c10::Error);
  EXPECT_THROW(bytes_spanned({5}, {kHuge}, 4), c10::Error);
}

TEST(TensorBytes, AdoptedMemoryIsNotCopiedAndCanGrow) {
  c10::DataPtr memory = c10::GetCPUAllocator()->allocate(sizeof(float));
  auto* const address = static_cast<float*>(memory.get());
  *address = 7;
  const at::Tensor tensor = at::empty({0}).set_(adopt_cpu_memory(std::move(memory), sizeof(float)));
  EXPECT_EQ(tensor.const_data_ptr<float>(), address);
  EXPECT_EQ(tensor.resize_({100})[0].item<float>(), 7);
}

}  // namespace
}  // namespace isograd

#include "comm/kernels.h"

#include <ATen/ATen.h>
#include <gtest/gtest.h>

#include <vector>

namespace isograd {
namespace {

/// Reduces into the last term, as the transports may.
at::Tensor reduce_rows(const at::Tensor& rows, Reduction reduction) {
  const at::Tensor copy = rows.clone();
  std::vector<const std::byte*> terms;
  for (const at::Tensor& row : copy.unbind()) {
    terms.push_back(static_cast<const std::byte*>(row.data_ptr()));
  }
  at::Tensor out = copy[-1];
  reduce_terms(terms, static_cast<std::byte*>(out.data_ptr()), out.numel(), out.scalar_type(),
               reduction);
  return out;
}

TEST(Kernels, AverageRoundsAsLibTorchDoesAtEveryLength) {
  at::manual_seed(0);
  for (const at::ScalarType dtype : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16}) {
    const at::ScalarType wide = dtype == at::kDouble ? at::kDouble : at::kFloat;
    for (const int terms : {1, 2, 3, 4, 7}) {
      for (const int count : {0, 1, 15, 17, 1023, 1024, 1025}) {
        const at::Tensor rows = at::randn({terms, count}).to(dtype);
        at::Tensor sum = rows[0].to(wide);
        for (int row = 1; row < terms; ++row) {
          sum = sum + rows[row].to(wide);
        }
        for (const double divisor : {4.0, 11.0}) {
          EXPECT_TRUE(
              reduce_rows(rows, {ReduceOp::Average, divisor}).equal((sum / divisor).to(dtype)))
              << terms << " terms of " << count << " " << dtype << " over " << divisor;
        }
      }
    }
  }
}

TEST(Kernels, IntegersWrapAroundAndKeepTheirOrder) {
  const at::Tensor rows = at::tensor({32767, -2, 32767, 3}, at::kShort).view({2, 2});
  EXPECT_TRUE(reduce_rows(rows, {ReduceOp::Sum}).equal(at::tensor({-2, 1}, at::kShort)));
  EXPECT_TRUE(reduce_rows(rows, {ReduceOp::Product}).equal(at::tensor({1, -6}, at::kShort)));
  EXPECT_EQ(reduce_rows(rows, {ReduceOp::Max})[1].item<int>(), 3);
  EXPECT_EQ(reduce_rows(rows.view(at::kUInt16), {ReduceOp::Max})[1].item<int>(), 65534);
}

TEST(Kernels, HalfPrecisionComplexNumbersAddAndMultiply) {
  const at::Tensor parts = at::tensor({1.0, 2.0, 3.0, -4.0}).to(at::kHalf);
  const at::Tensor rows = at::view_as_complex(parts.view({2, 1, 2}));
  const auto result = [&](ReduceOp op) { return at::view_as_real(reduce_rows(rows, {op}))[0]; };
  EXPECT_TRUE(result(ReduceOp::Sum).equal(at::tensor({4.0, -2.0}).to(at::kHalf)));
  EXPECT_TRUE(result(ReduceOp::Product).equal(at::tensor({11.0, 2.0}).to(at::kHalf)));
}

}  // namespace
}  // namespace isograd

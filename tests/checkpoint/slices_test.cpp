#include "checkpoint/slices.h"

#include <gtest/gtest.h>
#include <torch/torch.h>

namespace isograd::testing {
namespace {

using checkpoint::SliceRuns;

TEST(CheckpointSlices, MapEveryRangeBetweenASliceAndItsTensor) {
  const at::Tensor whole = at::arange(24).view({2, 4, 3});
  for (std::int64_t dim = 0; dim < 3; ++dim) {
    const at::Tensor slice = whole.narrow(dim, 1, whole.size(dim) / 2).flatten();
    const SliceRuns runs = SliceRuns::of(whole.sizes(), dim, 1, whole.size(dim) / 2);
    for (std::int64_t begin = 0; begin < slice.numel(); ++begin) {
      for (std::int64_t size = 1; begin + size <= slice.numel(); ++size) {
        const auto [first, count] = runs.around({begin, size});
        std::int64_t next = begin;
        runs.pick_for([&](std::int64_t index, const at::Tensor& elements) {
          EXPECT_EQ(index, std::exchange(next, next + elements.numel()));
          EXPECT_TRUE(elements.equal(slice.narrow(0, index, elements.numel())));
        })(first, whole.flatten().narrow(0, first, count));
        EXPECT_EQ(next, begin + size);
        runs.spread_to([](std::int64_t index, const at::Tensor& elements) {
          EXPECT_TRUE(elements.equal(at::arange(index, index + elements.numel())));
        })(begin, slice.narrow(0, begin, size));
      }
    }
  }
}

TEST(CheckpointSlices, RefuseAManifestInWhichTheyDoNotFit) {
  using checkpoint::describe_slices;
  const auto joined = [](const checkpoint::Json& entry, at::ScalarType second = at::kFloat) {
    checkpoint::Catalog catalog{{"a#0", {checkpoint::dtype_of(at::kFloat), {3, 5}}},
                                {"a#1", {checkpoint::dtype_of(second), {2, 5}}},
                                {"b", {checkpoint::dtype_of(at::kFloat), {}}}};
    checkpoint::add_sliced(catalog, {{"a", entry}});
    return catalog.at("a").shape;
  };
  EXPECT_EQ(joined(describe_slices(0, 2)), (std::vector<std::int64_t>{5, 5}));
  EXPECT_THROW(joined(describe_slices(0, 2), at::kDouble), checkpoint::Malformed);
  for (const auto& [dim, count] : {std::pair{1, 2}, {2, 2}, {-1, 2}, {0, 0}, {0, 3}, {0, 9}}) {
    EXPECT_THROW(joined(describe_slices(dim, count)), checkpoint::Malformed);
  }
}

}  // namespace
}  // namespace isograd::testing

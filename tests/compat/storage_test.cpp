#include "compat/storage.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/csrc/lazy/ts_backend/ts_backend_impl.h>

#include "compat/tensor.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

void expect_refused(const at::Tensor& tensor) {
  const auto refusal = ::testing::HasSubstr("no memory here");
  EXPECT_THAT(error_of<c10::Error>([&] { std::ignore = tensor.const_data_ptr(); }), refusal);
  EXPECT_THAT(error_of<c10::Error>([&] { std::ignore = tensor.sum(); }), refusal);
  EXPECT_THAT(error_of<c10::Error>([&] { tensor.fill_(1); }), refusal);
}

TEST(StoragePart, SharesMemoryButNotItsUseCount) {
  const at::Tensor whole = at::arange(4, at::kFloat);
  const c10::Storage part = part_of(whole.storage(), whole.data_ptr<float>() + 2, 8);
  const auto uses_of_whole = whole.storage().use_count();
  {
    const at::Tensor detached = tensor_on(part, whole.options(), {2}).detach();
    EXPECT_TRUE(detached.equal(whole.narrow(0, 2, 2)));
    EXPECT_GT(part.use_count(), 1U);
    EXPECT_EQ(whole.storage().use_count(), uses_of_whole);
  }
  EXPECT_EQ(part.use_count(), 1U);
  EXPECT_TRUE(is_part(part));
  EXPECT_FALSE(is_part(whole.storage()));
  EXPECT_TRUE(whole_of(part).is_alias_of(whole.storage()));
}

TEST(WeakStorage, DoesNotKeepItsStorageAlive) {
  at::Tensor tensor = at::zeros({2});
  const WeakStorage weak(tensor.storage());
  EXPECT_TRUE(weak.lock().is_alias_of(tensor.storage()));
  tensor.reset();
  EXPECT_FALSE(weak.lock());
  EXPECT_FALSE(WeakStorage().lock());
}

TEST(SealedStorage, RefusesAccessExceptWhileItIsUnsealed) {
  const c10::Storage storage =
      sealed_storage(16, c10::kCPU, std::make_shared<StorageOwner>(), "no memory here");
  const at::Tensor tensor = tensor_on(storage, at::dtype(at::kFloat), {4});
  const at::Tensor view = tensor.view({2, 2});
  EXPECT_TRUE(is_sealed(view));
  expect_refused(tensor);

  const at::Tensor values = at::arange(4, at::kFloat);
  unseal(storage, values.storage());
  EXPECT_FALSE(is_sealed(view));
  EXPECT_TRUE(view.equal(values.view({2, 2})));
  tensor.fill_(7);
  EXPECT_EQ(values[3].item<float>(), 7);

  seal(storage);
  expect_refused(view);
}

TEST(SealedStorage, KeepsItsOwnerForAsLongAsATensorUsesIt) {
  const auto owner = std::make_shared<StorageOwner>();
  at::Tensor tensor =
      tensor_on(sealed_storage(4, c10::kCPU, owner, ""), at::dtype(at::kFloat), {1});
  EXPECT_EQ(storage_owner(tensor), owner.get());
  tensor.reset();
  EXPECT_EQ(owner.use_count(), 1);
}

TEST(SealedStorage, IsToldFromEveryOtherKindOfTensor) {
  torch::lazy::InitTorchScriptBackend();
  for (const at::Tensor& other : {at::Tensor(), at::ones({2}), at::ones({2}).to_sparse(),
                                  at::ones({2}).to(at::kMeta), at::ones({2}).to(at::kLazy)}) {
    EXPECT_FALSE(is_sealed(other));
    EXPECT_EQ(storage_owner(other), nullptr);
  }
}

}  // namespace
}  // namespace isograd::testing

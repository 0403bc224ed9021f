#include "compat/tensor.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/optim/adagrad.h>

namespace isograd::testing {
namespace {

TEST(TensorId, SurvivesSetDataButIsNotSharedWithViews) {
  const at::Tensor tensor = at::ones({2});
  const TensorId id = id_of(tensor);
  tensor.set_data(at::zeros({3}, at::kDouble));
  EXPECT_EQ(id_of(tensor), id);
  EXPECT_NE(id_of(tensor.detach()), id);
  EXPECT_NE(id_of(tensor.view({3})), id);
}

TEST(WeakTensor, KeepsNoMemoryAndMatchesNoLaterTensor) {
  at::Tensor tensor = at::ones({2});
  const c10::Storage storage = tensor.storage();
  const WeakTensor weak(tensor);
  EXPECT_TRUE(weak.refers_to(tensor));
  EXPECT_TRUE(weak.lock().is_same(tensor));
  tensor.reset();
  EXPECT_EQ(storage.use_count(), 1U);
  EXPECT_FALSE(weak.lock().defined());
  EXPECT_FALSE(weak.refers_to(at::ones({2})));
}

TEST(TensorOn, SharesMemoryButNotTheVersionCounter) {
  const at::Tensor base = at::arange(6, at::kFloat);
  const auto version = base._version();
  const at::Tensor strided = strided_tensor_on(base.storage(), base.options(), {3}, {2}, 1);
  EXPECT_TRUE(strided.equal(at::tensor({1.0F, 3.0F, 5.0F})));
  tensor_on(base.storage(), base.options(), {2, 2}, 2).zero_();
  EXPECT_TRUE(base.equal(at::tensor({0.0F, 1.0F, 0.0F, 0.0F, 0.0F, 0.0F})));
  EXPECT_EQ(base._version(), version);
}

TEST(TensorOn, CanReadTheMemoryAsAConjugatedOrNegatedViewDoes) {
  const at::Tensor base = at::complex(at::ones({2}), at::ones({2}));
  for (const at::Tensor& view : {base.conj(), at::_neg_view(base)}) {
    const at::Tensor alias = tensor_on(base.storage(), base.options(), {2});
    copy_conj_and_neg(alias, view);
    EXPECT_TRUE(alias.clone().equal(view.clone()));
    EXPECT_FALSE(alias.clone().equal(base));
  }
}

TEST(VersionCounter, IsSharedAndMakesAutogradRefuseStaleValues) {
  const at::Tensor leaf = at::ones({2}).requires_grad_();
  const at::Tensor loss = leaf.sin().sum();
  const VersionCounter counter = version_counter_of(leaf);
  const auto version = counter.current_version();
  bump_version(leaf);
  EXPECT_EQ(counter.current_version(), version + 1);
  EXPECT_THROW(loss.backward(), c10::Error);
}

TEST(UntrackedGuard, HidesAWriteFromAutograd) {
  const at::Tensor leaf = at::ones({2}).requires_grad_();
  const auto version = leaf._version();
  {
    const UntrackedGuard untracked;
    leaf.copy_(at::zeros({2}));
  }
  EXPECT_EQ(leaf._version(), version);
  EXPECT_TRUE(leaf.is_leaf());
  EXPECT_EQ(leaf.sum().item<float>(), 0);
}

TEST(SpecialTensors, AreToldFromOrdinaryOnes) {
  const at::Tensor ordinary = at::zeros({2});
  EXPECT_FALSE(is_zero_tensor(ordinary));
  EXPECT_TRUE(is_zero_tensor(at::_efficientzerotensor({2})));

  // Python makes this call for a subclass that defines __torch_dispatch__.
  const at::Tensor subclass = at::zeros({2});
  subclass.unsafeGetTensorImpl()->set_python_dispatch(true);
  EXPECT_TRUE(is_python_subclass(subclass));
  EXPECT_FALSE(is_python_subclass(ordinary));
}

TEST(StateKey, FindsAParametersStateInAnOptimizer) {
  const at::Tensor parameter = at::ones({2}).requires_grad_();
  // Adagrad makes its state at construction.
  const torch::optim::Adagrad optimizer(std::vector{parameter});
  EXPECT_EQ(optimizer.state().count(state_key_of(parameter)), 1U);
}

}  // namespace
}  // namespace isograd::testing

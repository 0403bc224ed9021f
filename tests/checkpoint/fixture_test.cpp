#include <isograd/checkpoint.h>
#include <torch/optim/adam.h>

#include <cmath>

#include "checkpoint/trainer.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

TEST(CheckpointFixture, LoadsWhatPythonSavedInVersion1) {
  const auto model = fixture_model();
  auto parameters = model->named_parameters();
  torch::optim::Adam optimizer({parameters["head.bias"], parameters["head.weight"]});
  const auto extra = load(fixture(), {.model = model, .optimizer = &optimizer}).toGenericDict();

  for (const at::Tensor& parameter : model->parameters()) {
    const at::Tensor expected = at::arange(parameter.numel(), at::kFloat).view_as(parameter);
    const auto& state = dynamic_cast<torch::optim::AdamParamState&>(
        *optimizer.state().at(parameter.unsafeGetTensorImpl()));
    EXPECT_TRUE(parameter.equal(expected));
    EXPECT_TRUE(state.exp_avg().equal(expected / 2));
    EXPECT_TRUE(state.exp_avg_sq().equal(expected.square() / 4));
    EXPECT_EQ(state.step(), 1);
  }
  EXPECT_EQ(model->named_buffers()["seen"].item<std::int64_t>(), 7);
  const at::Tensor table = at::arange(4100).view({41, 100}).remainder(251).to(at::kByte);
  EXPECT_TRUE(model->named_buffers()["table.weight"].equal(table));
  const auto& options =
      dynamic_cast<torch::optim::AdamOptions&>(optimizer.param_groups()[0].options());
  EXPECT_EQ(options.lr(), 0.125);
  EXPECT_EQ(options.betas(), std::tuple(0.5, 0.75));

  EXPECT_EQ(extra.at("step").toInt(), 1);
  EXPECT_EQ(extra.at("best").toDouble(), INFINITY);
  EXPECT_EQ(extra.at(3), c10::IValue(c10::ivalue::Tuple::create("é", c10::IValue(), true)));
  EXPECT_EQ(extra.at("losses").toDoubleVector(), std::vector({0.5, 2.0}));
  EXPECT_TRUE(extra.at("mask").toTensor().equal(at::arange(2).eq(0).view({2, 1})));

  const std::vector<c10::IValue> states = load_rank_states(fixture());
  ASSERT_EQ(states.size(), 3);
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_EQ(states[rank].toListRef()[0].toInt(), rank);
    EXPECT_TRUE(states[rank].toListRef()[1].toTensor().equal(at::full({2}, rank, at::kLong)));
  }
}

}  // namespace
}  // namespace isograd::testing

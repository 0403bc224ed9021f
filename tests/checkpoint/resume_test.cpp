#include <isograd/checkpoint.h>
#include <torch/csrc/jit/api/module.h>

#include "checkpoint/trainer.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

using ::testing::HasSubstr;

class CheckpointLevels : public ::testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Level, CheckpointLevels, ::testing::Range(0, 4));

TEST_P(CheckpointLevels, RestoresAChangedRateAndTheStateWhenLoadedTwiceOnOtherRanks) {
  const ScratchFolder folder;
  const auto train_and_change_the_rate = [](Trainer& trainer) {
    trainer.step(0);
    trainer.optimizer->param_groups()[0].options().set_lr(0.2);
    trainer.step(1);
  };
  run_ranks({.size = 2}, [&](const Group& world) {
    Trainer trainer(world, GetParam());
    train_and_change_the_rate(trainer);
    save(folder.path(), {.model = trainer.model, .optimizer = trainer.optimizer.get(), .extra = 2});
  });
  run_ranks({.size = 3}, [&](const Group& world) {
    Trainer reference;
    train_and_change_the_rate(reference);
    reference.step(2);

    for (int level = 0; level < 4; ++level) {
      Trainer trainer(world, level);
      const LoadOptions options{.model = trainer.model, .optimizer = trainer.optimizer.get()};
      load(folder.path(), options);
      trainer.step(static_cast<int>(load(folder.path(), options).toInt()));
      EXPECT_TRUE(trainer.weights().allclose(reference.weights(), 1e-9, 1e-9)) << level;
      ASSERT_EQ(trainer.optimizer->param_groups().size(), 1);
      EXPECT_EQ(trainer.optimizer->param_groups()[0].params().size(), 4);
      EXPECT_EQ(trainer.optimizer->param_groups()[0].options().get_lr(), 0.2);
    }
  });
}

TEST(Checkpoint, TakesTorchScriptModules) {
  const ScratchFolder folder;
  const auto scripted = [](double value) {
    torch::jit::Module module("Scripted");
    module.register_parameter("weight", at::full({3}, value), /*is_buffer=*/false);
    module.register_buffer("count", at::full({}, value + 1));
    return module;
  };
  save(folder.path(), {.model = scripted(5)});
  const torch::jit::Module module = scripted(0);
  load(folder.path(), {.model = module});
  EXPECT_TRUE(module.attr("weight").toTensor().equal(at::full({3}, 5.0)));
  EXPECT_EQ(module.attr("count").toTensor().item<double>(), 6);
}

TEST(Checkpoint, NamesThePlaceOfAValueThatItCannotHold) {
  const ScratchFolder folder;
  const auto refusal = [&](const c10::IValue& value) {
    c10::impl::GenericDict extra(c10::StringType::get(), c10::AnyType::get());
    extra.insert("a", c10::ivalue::Tuple::create(1, value));
    return error_of<UsageError>([&] { save(folder.path() / "c", {.extra = extra}); });
  };
  c10::Dict<double, std::int64_t> by_double;
  by_double.insert(0.5, 1);
  EXPECT_THAT(refusal(c10::Device("cpu")), HasSubstr("extra['a'][1] is of type Device"));
  EXPECT_THAT(refusal(at::Tensor()), HasSubstr("extra['a'][1] is an undefined tensor"));
  EXPECT_THAT(refusal("\xff"), HasSubstr("extra['a'][1] has a string that is not UTF-8"));
  EXPECT_THAT(refusal(by_double), HasSubstr("extra['a'][1] has a key of type Double"));
  EXPECT_THAT(tree_of(folder.path()), ::testing::IsEmpty());

  // The remedy for such a string.
  save(folder.path() / "c", {.extra = at::full({1}, 0xff, at::kByte)});
  EXPECT_EQ(load(folder.path() / "c").toTensor().item<std::uint8_t>(), 0xff);
}

TEST(Checkpoint, ResizesOnlyAnEmptyBuffer) {
  const ScratchFolder folder;
  const auto model_with = [](const at::Tensor& buffer) {
    auto model = std::make_shared<torch::nn::Module>();
    model->register_buffer("seen", buffer);
    return model;
  };
  save(folder.path(), {.model = model_with(at::arange(3, at::kFloat))});
  const at::Tensor buffer = at::empty({0}, at::kDouble);
  load(folder.path(), {.model = model_with(buffer)});
  EXPECT_TRUE(buffer.equal(at::arange(3, at::kDouble)));
  EXPECT_THAT(
      error_of<UsageError>([&] { load(folder.path(), {.model = model_with(at::ones({2}))}); }),
      HasSubstr("'seen' is [2] float32 in the model, but was saved as [3]"));
}

TEST(Checkpoint, LoadsTheDeepestValueThatItSaves) {
  const ScratchFolder folder;
  const auto nested = [](int depth) {
    c10::IValue value = 1;
    for (int level = 0; level < depth; ++level) {
      c10::impl::GenericDict dict(c10::IntType::get(), c10::AnyType::get());
      dict.insert(level, value);
      value = dict;
    }
    return value;
  };
  save(folder.path(), {.extra = nested(32)});
  EXPECT_THAT(error_of<UsageError>([&] { save(folder.path(), {.extra = nested(33)}); }),
              HasSubstr("nested more than 32 deep"));
  EXPECT_EQ(c10::str(load(folder.path())), c10::str(nested(32)));
}

}  // namespace
}  // namespace isograd::testing

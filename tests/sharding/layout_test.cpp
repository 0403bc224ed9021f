#include <cmath>

#include "comm/communicator.h"
#include "gradients/gradient_accessor.h"
#include "gradients/param_layout.h"
#include "sharding/clipping.h"
#include "sharding/torch_optimizer.h"
#include "sharding/twins.h"
#include "sharding/whole_states.h"

namespace isograd::testing {
namespace {

TEST(ParamLayout, HasAnEntrysFactsForAsLongAsItLives) {
  const at::Tensor parameter = at::zeros({2});
  const std::uint64_t revision = layout_revision();
  LayoutEntry older =
      add_to_layout(parameter, {.split = {{.dim = 1}}, .pipeline = {{.stages = 2}}});
  LayoutEntry newer = add_to_layout(parameter, {.pipeline = {{.stages = 3}}});
  EXPECT_NE(layout_revision(), revision);
  parameter.set_data(at::ones({2}));
  EXPECT_EQ(layout_of(parameter).split->dim, 1);
  EXPECT_EQ(layout_of(parameter).pipeline->stages, 3);
  EXPECT_FALSE(layout_of(parameter.detach()).pipeline);
  older.reset();
  EXPECT_FALSE(layout_of(parameter).split);
  EXPECT_EQ(layout_of(parameter).pipeline->stages, 3);
  newer.reset();
  EXPECT_FALSE(layout_of(parameter).pipeline);
  EXPECT_EQ(parameter.use_count(), 1);
}

TEST_P(AtEveryLevel, TheLayoutSaysWhatIsSharded) {
  run(3, {"a"}, [](ShardedTwins& twins) {
    twins.step({"a"});
    const at::Tensor weight = (*twins.model)["a.weight"];
    const ParamLayout layout = layout_of(weight);
    EXPECT_EQ(layout.replicas->info().size(), 3);
    EXPECT_EQ(layout.reducers.size(), 1);
    const FlatShards* state = layout.state_of(view_of(twins.optimizer).get());
    ASSERT_NE(state, nullptr);
    EXPECT_EQ(state->spec.owners(), 3);
    EXPECT_EQ(GradientAccessor(weight).shards().has_value(), twins.level.number >= 2);
    EXPECT_EQ(layout.weights.has_value(), twins.level.number == 3);
  });
}

// What a pipeline does with gradients in one call, and to undo one.
TEST_P(AtEveryLevel, GradientsCanBeSetAsideScaledAndAdded) {
  run(3, {"a", "b"}, [](ShardedTwins& twins) {
    const auto work = [](int step, double factor) {
      return [=](Stack& stack, int rank) {
        (loss_of(stack.layers({"a", "b"}, rows(rank, step))) * factor).backward();
      };
    };
    const std::vector<at::Tensor> parameters = twins.model->parameters();
    const auto take_all = [&] {
      return c10::fmap(parameters,
                       [](const at::Tensor& each) { return GradientAccessor(each).take(); });
    };
    work(0, 1)(*twins.model, twins.world.rank());
    std::vector<at::Tensor> earlier = take_all();
    work(1, 1)(*twins.model, twins.world.rank());
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      const GradientAccessor gradient(parameters[index]);
      gradient.values().mul_(0.25);
      gradient.accumulate(std::move(earlier[index]));
    }
    earlier = take_all();
    work(2, 1)(*twins.model, twins.world.rank());
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      GradientAccessor(parameters[index]).restore(std::move(earlier[index]));
    }

    twins.exact = false;
    twins.run_reference(
        [&](Stack& stack, int rank) {
          work(0, 1)(stack, rank);
          work(1, 0.25)(stack, rank);
        },
        3);
    twins.compare_gradients();
    twins.update();
  });
}

TEST_P(AtEveryLevel, AModelCanBeRebuiltOnFewerRanksWithItsState) {
  run(3, [](const Group& world) {
    const Group survivors = world.split(world.rank() == 1 ? 1 : 0);
    ShardedTwins before(world, GetParam(),
                        [] { return std::make_shared<Stack>(std::vector<std::string>{"a", "b"}); });
    before.step({"a", "b"});
    before.step({"a", "b"});
    const std::vector<Fields> states =
        gather_states(*ShardingInternals::impl(before.optimizer), std::nullopt);
    gathered(*before.model, [&] {
      for (const at::Tensor& parameter : before.model->parameters()) {
        parameter.mutable_grad().reset();
        parameter.set_data(parameter.detach().clone());
      }
    });
    if (world.rank() == 1) {
      return;
    }

    ShardedOptimizer optimizer(before.model->parameters(), *ShardedTwins::momentum().options,
                               survivors);
    DataParallelOptions options = GetParam().options;
    if (GetParam().number == 3) {
      options.shard_parameters = before.model->children();
    }
    using Recipients = DataParallel::Recipients;
    const DataParallel parallel(
        before.model, GetParam().number == 1 ? Recipients(survivors) : Recipients(optimizer),
        options);
    set_whole_states(*ShardingInternals::impl(optimizer), states);
    loss_of(before.model->layers({"a", "b"}, rows(survivors.rank(), 5))).backward();
    optimizer.step();

    before.reference->zero_grad();
    for (int rank = 0; rank < 2; ++rank) {
      (loss_of(before.reference->layers({"a", "b"}, rows(rank, 5))) / 2).backward();
    }
    before.plain->step();
    gathered(*before.model, [&] {
      for (const auto& item : before.reference->named_parameters()) {
        EXPECT_TRUE((*before.model)[item.key()].allclose(item.value(), 1e-4, 1e-5)) << item.key();
      }
    });
  });
}

}  // namespace
}  // namespace isograd::testing

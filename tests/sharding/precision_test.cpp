#include <torch/torch.h>

#include "sharding/twins.h"

namespace isograd::testing {
namespace {

using ::testing::HasSubstr;

std::shared_ptr<Stack> seeded_stack() {
  torch::manual_seed(0);
  return std::make_shared<Stack>(std::vector<std::string>{"a", "b"});
}

std::vector<at::Tensor> weights_of(const Stack& model) {
  std::vector<at::Tensor> weights;
  gathered(model, [&] {
    weights = c10::fmap(model.parameters(), [](const auto& each) { return each.detach().clone(); });
  });
  return weights;
}

TEST_P(WithShardedParameters, ParamDtypeComputesIn16BitsAndUpdatesIn32) {
  run(3, [](const Group& world) {
    const auto model = seeded_stack();
    ShardedOptimizer optimizer(model->parameters(), torch::optim::SGDOptions(0.5), world);
    DataParallelOptions options = GetParam().options;
    options.shard_parameters = model->children();
    options.param_dtype = at::kBFloat16;
    options.reduce_dtype = at::kFloat;
    const DataParallel parallel(model, optimizer, options);
    const auto backward = [](const Stack& net, int rank, int step) {
      const at::Tensor output = net.layers({"a", "b"}, rows(rank, step).to(at::kBFloat16));
      loss_of(output.to(at::kFloat)).backward();
    };

    std::vector<at::Tensor> expected = weights_of(*seeded_stack());
    for (int step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      backward(*model, world.rank(), step);
      optimizer.step();

      const auto twin = seeded_stack();
      for (std::size_t index = 0; index < expected.size(); ++index) {
        twin->parameters()[index].set_data(expected[index].to(at::kBFloat16));
      }
      for (int rank = 0; rank < 3; ++rank) {
        twin->zero_grad();
        backward(*twin, rank, step);
        for (std::size_t index = 0; index < expected.size(); ++index) {
          expected[index].sub_(twin->parameters()[index].grad().to(at::kFloat), 0.5 / 3);
        }
      }
      const std::vector<at::Tensor> actual = weights_of(*model);
      for (std::size_t index = 0; index < expected.size(); ++index) {
        EXPECT_TRUE(actual[index].allclose(expected[index], 0, 1e-6));
      }
      expected = actual;
    }
  });
}

TEST_P(WithShardedParameters, ParamDtypeRefusesWholeParameters) {
  run(2, [](const Group& world) {
    const auto model = seeded_stack();
    ShardedOptimizer optimizer(model->parameters(), torch::optim::SGDOptions(0.5), world);
    DataParallelOptions options{.param_dtype = at::kHalf};
    EXPECT_THAT(error_of<UsageError>([&] { const DataParallel refused(model, world, options); }),
                HasSubstr("param_dtype needs sharded parameters"));
    options.shard_parameters = {model->children().front()};
    EXPECT_THAT(
        error_of<UsageError>([&] { const DataParallel refused(model, optimizer, options); }),
        HasSubstr("b.weight would stay whole"));

    options.shard_parameters.push_back(model);
    const DataParallel parallel(model, optimizer, options);
    at::Tensor weight = (*model)["b.weight"];
    EXPECT_EQ(gathered(*model, [&] { return weight; }).scalar_type(), at::kHalf);
    gathered(*model, [&] { EXPECT_TRUE(weight.equal((*seeded_stack())["b.weight"])); });
  });
}

}  // namespace
}  // namespace isograd::testing

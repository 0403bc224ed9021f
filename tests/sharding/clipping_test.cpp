#include <torch/csrc/jit/api/module.h>
#include <torch/torch.h>

#include <limits>

#include "sharding/twins.h"

namespace isograd::testing {
namespace {

TEST_P(AtEveryLevel, ClippingTheModelMatchesOneProcess) {
  run(3, {"a", "b"}, [](ShardedTwins& twins) {
    const auto work = [](Stack& net, int rank) {
      loss_of(net.layers({"a", "b"}, rows(rank, 0))).backward();
    };
    for (const double order : {2.0, std::numeric_limits<double>::infinity()}) {
      twins.optimizer.zero_grad();
      work(*twins.model, twins.world.rank());
      twins.run_reference(work, 3);
      const double norm =
          torch::nn::utils::clip_grad_norm_(twins.reference->parameters(), 0.01, order);
      EXPECT_GT(norm, 0.02);
      EXPECT_NEAR(clip_grad_norm(twins.model, 0.01, order).item<double>(), norm, norm * 1e-5);
      twins.update();
    }
  });
}

TEST(ClipGradNorm, TakesEveryKindOfModelAndCountsATiedWeightOnce) {
  run_ranks({2}, [](const Group& world) {
    const at::Tensor weight = at::zeros({4}).requires_grad_();
    weight.mutable_grad() = at::full({4}, 4.0);
    torch::nn::Identity holder;
    holder->register_parameter("first", weight);
    holder->register_parameter("second", weight);
    EXPECT_NEAR(clip_grad_norm(holder, 2).item<double>(), 8, 1e-5);
    torch::jit::Module script("script");
    script.register_parameter("weight", weight, /*is_buffer=*/false);
    EXPECT_NEAR(clip_grad_norm(script, 1).item<double>(), 2, 1e-5);
    EXPECT_THROW(clip_grad_norm(std::shared_ptr<torch::nn::Module>(), 1), UsageError);

    Pipeline pipeline(
        torch::nn::Sequential(torch::nn::Linear(kWidth, kWidth), torch::nn::Linear(kWidth, kWidth)),
        [](const at::Tensor& output, const at::Tensor& target) {
          return at::mse_loss(output, target);
        },
        world);
    pipeline.forward_backward(rows(0, 0), rows(1, 0));
    EXPECT_GT(clip_grad_norm(pipeline, 0.01).item<double>(), 0.02);
    EXPECT_NEAR(pipeline.clip_grad_norm(1).item<double>(), 0.01, 1e-5);
  });
}

}  // namespace
}  // namespace isograd::testing

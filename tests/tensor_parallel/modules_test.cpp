#include <gtest/gtest.h>
#include <isograd/isograd.h>
#include <torch/torch.h>

#include "gradients/param_layout.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

namespace nn = torch::nn;

constexpr std::int64_t kVocabulary = 11;

/// With no group it is the unsplit model.
nn::Sequential make_model(const std::optional<Group>& group) {
  if (group) {
    return nn::Sequential(VocabParallelEmbedding(nn::EmbeddingOptions(kVocabulary, 4), *group),
                          ColumnParallelLinear(nn::LinearOptions(4, 7), *group), nn::Tanh(),
                          RowParallelLinear(nn::LinearOptions(7, 4), *group),
                          ColumnParallelLinear(nn::LinearOptions(4, kVocabulary), *group));
  }
  return nn::Sequential(nn::Embedding(kVocabulary, 4), nn::Linear(4, 7), nn::Tanh(),
                        nn::Linear(7, 4), nn::Linear(4, kVocabulary));
}

at::Tensor own_part(const at::Tensor& parameter, const at::Tensor& whole) {
  const auto split = layout_of(parameter).split;
  return split ? whole.narrow(split->dim, split->offset, parameter.size(split->dim)) : whole;
}

TEST(TensorParallel, ModulesStartAndTrainAsTheUnsplitOnes) {
  run_ranks({.size = 3}, [](const Group& world) {
    torch::manual_seed(0);
    nn::Sequential twin = make_model(std::nullopt);
    torch::manual_seed(world.rank());
    nn::Sequential model = make_model(world);
    torch::optim::SGD optimizer(model->parameters(), 0.5);
    torch::optim::SGD twins_optimizer(twin->parameters(), 0.5);
    for (int step = 0; step < 3; ++step) {
      const at::Tensor tokens = torch::randint(kVocabulary, {9}, at::kLong);
      vocab_parallel_cross_entropy(model->forward(tokens), tokens, world).backward();
      nn::functional::cross_entropy(twin->forward(tokens), tokens).backward();
      EXPECT_THROW(nn::utils::clip_grad_norm_(model->parameters(), 0.1), UsageError);
      EXPECT_THROW(nn::utils::clip_grad_norm_(model->parameters(), 0.1, INFINITY), UsageError);
      EXPECT_NEAR(clip_grad_norm(model, 0.1).item<double>(),
                  nn::utils::clip_grad_norm_(twin->parameters(), 0.1), 1e-5);
      for (torch::optim::SGD* each : {&optimizer, &twins_optimizer}) {
        each->step();
        each->zero_grad(/*set_to_none=*/step == 0);
      }
    }
    for (const auto& item : model->named_parameters()) {
      const at::Tensor expected = own_part(item.value(), twin->named_parameters()[item.key()]);
      EXPECT_TRUE(item.value().allclose(expected, 1e-4, 1e-6)) << item.key();
    }
  });
}

TEST(TensorParallel, ATiedHeadSharesItsEmbeddingsSlice) {
  run_ranks({.size = 2}, [](const Group& world) {
    torch::manual_seed(0);
    nn::Embedding whole(kVocabulary, 4);
    torch::manual_seed(0);
    VocabParallelEmbedding embedding(nn::EmbeddingOptions(kVocabulary, 4), world);
    ColumnParallelLinear head(embedding, ColumnParallelOptions{.gather_output = true});
    const at::Tensor tokens = torch::arange(kVocabulary);
    head(embedding(tokens)).square().sum().backward();
    torch::linear(whole(tokens), whole->weight).square().sum().backward();
    EXPECT_TRUE(own_part(head->weight, whole->weight.grad()).allclose(head->weight.grad().clone()));
  });
}

/// Scales each update by the norm of its whole parameter.
struct TrustRatio final : torch::optim::SGD {
  using SGD::SGD;
  at::Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    for (const auto& group : param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        parameter.sub_(parameter.grad() * parameter.norm(), 1e-3);
      }
    }
    return {};
  }
};

TEST(TensorParallel, RefusesWhatWouldNotGiveTheUnsplitResult) {
  run_ranks({.size = 2}, [](const Group& world) {
    EXPECT_THROW(
        ColumnParallelLinear(nn::LinearOptions(4, 12), world, ColumnParallelOptions{.heads = 3}),
        UsageError);
    const nn::Sequential model = make_model(world);
    EXPECT_THROW(DataParallel(model, world), UsageError);
    const Group alone = world.split(world.rank());
    const auto factory = [](const auto& groups) {
      return std::make_unique<TrustRatio>(groups, torch::optim::SGDOptions(0.1));
    };
    EXPECT_THROW(
        ShardedOptimizer(model->parameters(), torch::optim::SGDOptions(0.1), alone, factory),
        UsageError);
    const ShardedOptimizer elementwise(model->parameters(), torch::optim::AdamWOptions(), alone);
  });
}

}  // namespace
}  // namespace isograd::testing

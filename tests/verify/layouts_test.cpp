// verify on tensor parallelism, hybrid sharding and sharded pipelines, with accumulation and
// clipping.

#include <isograd/isograd.h>
#include <torch/torch.h>

#include <map>
#include <set>

#include "support/ranks.h"

namespace isograd::testing {
namespace {

using ::testing::HasSubstr;
using Causes = std::map<std::string, Difference::Cause>;
using Model = torch::nn::Sequential;

/// A slice of a weight is large enough for two shards.
constexpr std::int64_t kFeatures = 100;
constexpr std::int64_t kHeadWidth = 30;
constexpr std::int64_t kHidden = 4 * kHeadWidth;
constexpr int kMicrobatches = 3;
constexpr double kMaxNorm = 0.01;

/// Scales all heads alike. Under tensor parallelism it sees only some, and gets a partial gradient.
struct HeadScale : torch::nn::Module {
  // NOLINTNEXTLINE(readability-make-member-function-const): `Sequential` takes no const forward.
  at::Tensor forward(const at::Tensor& x) {
    return (x.unflatten(-1, {-1, kHeadWidth}) * weight).tanh().flatten(-2);
  }
  at::Tensor weight = register_parameter("weight", torch::rand({kHeadWidth}));
};

Model whole_model() {
  return Model(torch::nn::Linear(kFeatures, kHidden), HeadScale(),
               torch::nn::Linear(kHidden, kFeatures), torch::nn::Linear(kFeatures, kFeatures));
}

Model split_model(const Group& tensor) {
  return Model(ColumnParallelLinear(torch::nn::LinearOptions(kFeatures, kHidden), tensor),
               HeadScale(), RowParallelLinear(torch::nn::LinearOptions(kHidden, kFeatures), tensor),
               torch::nn::Linear(kFeatures, kFeatures));
}

at::Tensor scale_of(Model& model) {
  return model->named_parameters()["1.weight"];
}

void sum_each_partial_gradient(Model& model, const Group& tensor) {
  scale_of(model).register_hook([tensor](const at::Tensor& gradient) {
    at::Tensor sum = gradient.clone();
    tensor.all_reduce(sum);
    return sum;
  });
}

at::Tensor rows_of(int batch) {
  return at::randn({4, kFeatures}, at::detail::createCPUGenerator(batch + 1));
}

at::Tensor batch_loss(Model& model, int batch) {
  return torch::mse_loss(model->forward(rows_of(batch)), rows_of(batch).sin());
}

void accumulate(Model& model, int replica, double factor = 1) {
  for (int index = 0; index < kMicrobatches; ++index) {
    const auto forward = [&] { return batch_loss(model, (replica * kMicrobatches) + index); };
    (gathered(*model, forward) * factor / kMicrobatches).backward();
  }
}

/// The options of a step on a model that is split over `tensor`.
VerifyOptions<Model> split_options(const Group& world, const Group& tensor,
                                   std::function<StepResult(Model&)> step,
                                   std::optional<double> max_norm = std::nullopt) {
  return {
      .step = std::move(step),
      .optimizer = [](const auto& all) { return std::make_shared<torch::optim::AdamW>(all, 1e-2); },
      .replicas = world.size() / tensor.size(),
      .microbatches = kMicrobatches,
      .max_norm = max_norm,
      .make_parallel = [tensor] { return split_model(tensor); }};
}

Causes causes_of(const Verification& result, Difference::Of of = Difference::Of::Gradient) {
  Causes causes;
  for (const Difference& difference : result.differences) {
    if (difference.of == of) {
      causes[difference.name] = difference.cause;
    }
  }
  return causes;
}

Causes everywhere(Difference::Cause cause) {
  Causes causes;
  for (const std::string& name : whole_model()->named_parameters().keys()) {
    causes[name] = cause;
  }
  return causes;
}

/// `verify_with(factor)` must pass, and fail in every gradient if the loss has another factor.
void check_layout(const std::function<Verification(double)>& verify_with) {
  const Verification right = verify_with(1);
  EXPECT_TRUE(right.ok()) << right.summary;
  const Verification wrong = verify_with(1.25);
  EXPECT_EQ(causes_of(wrong), everywhere(Difference::Cause::Scaled)) << wrong.summary;
  EXPECT_EQ(causes_of(wrong, Difference::Of::Norm),
            (Causes{{"norm", Difference::Cause::Gradient}}));
}

TEST(VerifyLayouts, PassesTensorParallelismWithHybridShardingAndWithAShardedPipeline) {
  run_ranks({8}, [](const Group& world) {
    const int rank = world.rank();
    const Group tensor = world.split(rank / 2, rank);
    const Group others = world.split(rank % 2, rank);
    const Group shards = others.split(others.rank() / 2, rank);
    const Group copies = others.split(others.rank() % 2, rank);
    const torch::optim::AdamWOptions adamw(1e-2);
    for (const int level : {2, 3}) {
      check_layout([&](double factor) {
        const auto step = [&](Model& model) {
          sum_each_partial_gradient(model, tensor);
          const auto optimizer =
              std::make_shared<ShardedOptimizer>(model->parameters(), adamw, shards);
          DataParallelOptions options{.replicate_group = copies};
          options.shard_parameters.assign(level == 3 ? 1 : 0, model.ptr());
          const DataParallel parallel(model, *optimizer, options);
          accumulate(model, others.rank(), factor);
          return StepResult(optimizer, clip_grad_norm(model, kMaxNorm));
        };
        return verify(whole_model, batch_loss, world, split_options(world, tensor, step, kMaxNorm));
      });
    }
    check_layout([&](double factor) {
      const auto step = [&](Model& model) {
        sum_each_partial_gradient(model, tensor);
        Pipeline pipeline(
            model, [](const at::Tensor& y, const at::Tensor& t) { return torch::mse_loss(y, t); },
            others, {.stages = 2, .balance = {3, 1}});
        const auto optimizer =
            std::make_shared<ShardedOptimizer>(pipeline.parameters(), adamw, pipeline.data_group());
        pipeline.shard(*optimizer, model->children());
        const int first = pipeline.replica() * kMicrobatches;
        const at::Tensor x = at::cat({rows_of(first), rows_of(first + 1), rows_of(first + 2)});
        pipeline.forward_backward(x, x.sin(), factor);
        return StepResult(optimizer, pipeline.clip_grad_norm(kMaxNorm));
      };
      VerifyOptions<Model> options = split_options(world, tensor, step, kMaxNorm);
      options.replicas = 2;
      return verify(whole_model, batch_loss, world, options);
    });
  });
}

TEST(VerifyLayouts, NamesAPartialGradientThatIsNotSummedOrIsSummedAgain) {
  run_ranks({4}, [](const Group& world) {
    const Group tensor = world.split(world.rank() / 2, world.rank());
    const Group data = world.split(world.rank() % 2, world.rank());
    const auto summing_after = [&](const std::set<int>& microbatches) {
      const auto step = [&](Model& model) {
        for (int index = 0; index < kMicrobatches; ++index) {
          (batch_loss(model, (data.rank() * kMicrobatches) + index) / kMicrobatches).backward();
          if (microbatches.contains(index)) {
            tensor.all_reduce(scale_of(model).grad());
          }
        }
        for (const at::Tensor& parameter : model->parameters()) {
          data.all_reduce(parameter.grad(), ReduceOp::Average);
        }
        return nullptr;
      };
      return verify(whole_model, batch_loss, world, split_options(world, tensor, step));
    };
    EXPECT_TRUE(summing_after({2}).ok());
    EXPECT_EQ(causes_of(summing_after({})),
              (Causes{{"1.weight", Difference::Cause::PartialNotSummed}}));
    const Verification again = summing_after({0, 1, 2});
    EXPECT_EQ(causes_of(again), (Causes{{"1.weight", Difference::Cause::SummedAgain}}));
    EXPECT_THAT(again.summary, HasSubstr("the first counts 4 times"));
  });
}

TEST(VerifyLayouts, NamesANormThatCountsReplicasTwiceOrCoversOneRank) {
  run_ranks({4}, [](const Group& world) {
    const Group tensor = world.split(world.rank() / 2, world.rank());
    const Group data = world.split(world.rank() % 2, world.rank());
    const auto adding_squares_over = [&](const Group& group) {
      const auto step = [&](Model& model) {
        sum_each_partial_gradient(model, tensor);
        const DataParallel parallel(model, data);
        accumulate(model, data.rank());
        const at::Tensor squares = at::zeros({});
        for (const at::Tensor& parameter : model->parameters()) {
          squares.add_(parameter.grad().square().sum());
        }
        group.all_reduce(squares);
        for (const at::Tensor& parameter : model->parameters()) {
          parameter.grad().mul_(kMaxNorm / (squares.sqrt() + 1e-6));
        }
        return StepResult(nullptr, squares.sqrt());
      };
      const Verification result =
          verify(whole_model, batch_loss, world, split_options(world, tensor, step, kMaxNorm));
      EXPECT_EQ(causes_of(result), Causes()) << result.summary;
      return causes_of(result, Difference::Of::Norm);
    };
    const Causes twice{{"norm", Difference::Cause::CountedTwice}};
    EXPECT_EQ(adding_squares_over(tensor), twice);
    EXPECT_EQ(adding_squares_over(world), twice);
    EXPECT_EQ(adding_squares_over(world.split(world.rank(), 0)),
              (Causes{{"norm", Difference::Cause::NeverReduced}}));
  });
}

TEST(VerifyLayouts, FindsATiedCopyThatEndsWithoutAGradient) {
  run_ranks({2}, [](const Group& world) {
    const auto make = [] {
      const torch::nn::Linear tied(kFeatures, kFeatures);
      return Model(tied, torch::nn::Tanh(), tied);
    };
    const auto step = [&](Model& model) {
      Pipeline pipeline(
          model, [](const at::Tensor& y, const at::Tensor& t) { return torch::mse_loss(y, t); },
          world, {.balance = {2, 1}});
      pipeline.forward_backward(rows_of(0), rows_of(0).sin());
      if (pipeline.stage() == 1) {
        model->parameters().front().mutable_grad().reset();
      }
      return nullptr;
    };
    const Verification result = verify(make, batch_loss, world, {.step = step, .replicas = 1});
    ASSERT_EQ(causes_of(result), (Causes{{"0.weight", Difference::Cause::NoGradient}}));
    EXPECT_EQ(result.differences.front().ranks, std::vector{1});
  });
}

TEST(VerifyLayouts, AccumulatesAndClipsInTheDefaultStepAndRefusesBadSettings) {
  run_ranks({2}, [](const Group& world) {
    const auto refusal = [&](const auto& make, const VerifyOptions<Model>& options) {
      return error_of<UsageError>([&] { std::ignore = verify(make, batch_loss, world, options); });
    };
    EXPECT_THAT(refusal([&] { return split_model(world); }, {}), HasSubstr("0.weight is split"));
    EXPECT_THAT(refusal(whole_model, {.microbatches = 0}), HasSubstr("0 micro-batches"));
    EXPECT_THAT(refusal(whole_model, {.max_norm = 0}), HasSubstr("must be positive"));
    EXPECT_THAT(refusal(whole_model, {.step = [](Model&) { return nullptr; }, .max_norm = 1}),
                HasSubstr("must clip"));
    EXPECT_THAT(refusal(whole_model, {[](Model&) { return StepResult(nullptr, at::ones({})); }}),
                HasSubstr("Also pass the `max_norm`"));
    const Verification result = verify(whole_model, batch_loss, world,
                                       {.microbatches = kMicrobatches, .max_norm = kMaxNorm});
    EXPECT_TRUE(result.ok()) << result.summary;
  });
}

}  // namespace
}  // namespace isograd::testing

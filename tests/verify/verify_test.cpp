#include <isograd/isograd.h>
#include <torch/torch.h>

#include <limits>

#include "support/ranks.h"
#include "support/warnings.h"

namespace isograd::testing {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using ::testing::AllOf;
using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using Cause = Difference::Cause;
using Of = Difference::Of;
using Options = VerifyOptions<nn::Sequential>;
using OptimizerPtr = std::shared_ptr<optim::Optimizer>;

/// Wide enough for a slice of a weight on each of three ranks.
constexpr std::int64_t kWidth = 100;
constexpr std::int64_t kRows = 6;

nn::Sequential make_model() {
  return nn::Sequential(nn::Linear(kWidth, kWidth), nn::Tanh(), nn::Linear(kWidth, kWidth));
}

nn::Sequential with_dropout() {
  return nn::Sequential(nn::Linear(kWidth, kWidth), nn::Dropout(), nn::Linear(kWidth, kWidth),
                        nn::Dropout());
}

at::Tensor batch(int replica, std::int64_t rows = kRows) {
  return at::randn({rows, kWidth}, at::detail::createCPUGenerator(replica + 1));
}

at::Tensor loss_of(nn::Sequential& model, int replica) {
  const at::Tensor x = batch(replica).to(model->parameters().front().dtype());
  return torch::mse_loss(model->forward(x), x.sin());
}

Loss counted_loss(nn::Sequential& model, int replica) {
  const at::Tensor x = batch(replica, 2 + (3 * replica));
  return {torch::mse_loss(model->forward(x), x.sin()), x.size(0)};
}

OptimizerPtr adamw(const std::vector<at::Tensor>& parameters) {
  return std::make_shared<optim::AdamW>(parameters, 1e-2);
}

/// A step of the kind that is written by hand, with `reduce` for each gradient.
Options by_hand(const Group& world, const std::function<void(at::Tensor&)>& reduce) {
  return {.step = [=](nn::Sequential& model) {
    loss_of(model, world.rank()).backward();
    for (const at::Tensor& parameter : model->parameters()) {
      reduce(parameter.mutable_grad());
    }
    return nullptr;
  }};
}

std::vector<Difference> only(Of of, const Verification& result) {
  std::vector<Difference> differences = result.differences;
  std::erase_if(differences, [&](const Difference& each) { return each.of != of; });
  return differences;
}

void expect_cause(const Verification& result, Cause cause, const std::string& words) {
  EXPECT_FALSE(result.ok());
  EXPECT_EQ(only(Of::Gradient, result).size(), 4);
  EXPECT_THAT(
      only(Of::Gradient, result),
      Each(AllOf(Field(&Difference::cause, cause), Field(&Difference::message, HasSubstr(words)))))
      << result.summary;
}

void expect_ok(const Verification& result) {
  EXPECT_TRUE(result.ok()) << result.summary;
}

// Programs may call a step themselves, and use its result as a pointer.
static_assert(requires(const VerifyOptions<int>& options, int model) {
  options.step(model)->step();
  options.step(model).get() == nullptr;
  std::dynamic_pointer_cast<torch::optim::SGD>(options.step(model));
  { options.step(model) } -> std::convertible_to<std::shared_ptr<torch::optim::Optimizer>>;
});

TEST(Verify, PassesDataParallelInEveryDtypeAndSaysNothing) {
  run_ranks({3}, [](const Group& world) {
    const Warnings warnings;
    torch::manual_seed(world.rank());
    const at::Tensor state = at::detail::getDefaultCPUGenerator().get_state();
    for (const at::ScalarType dtype : {at::kDouble, at::kFloat, at::kHalf, at::kBFloat16}) {
      const auto make = [&] {
        nn::Sequential model = make_model();
        model->to(dtype);
        return model;
      };
      const Verification result = verify(make, loss_of, world);
      EXPECT_EQ(result.summary, "The step of 3 replicas equals that of one process.");
      EXPECT_THAT(result.differences, IsEmpty());
    }
    EXPECT_TRUE(state.equal(at::detail::getDefaultCPUGenerator().get_state()));
    EXPECT_THAT(warnings.lines(), IsEmpty());
  });
}

TEST(Verify, PassesAWorldOfOneAndASharedPointer) {
  run_ranks({1}, [](const Group& world) {
    expect_ok(verify([] { return std::make_shared<nn::LinearImpl>(kWidth, 2); },
                     [](auto& model, int replica) { return model->forward(batch(replica)).sum(); },
                     world));
  });
}

TEST(Verify, PassesEveryLevelOfShardingAndFindsAnotherLearningRate) {
  run_ranks({3}, [](const Group& world) {
    for (const int level : {1, 2, 3}) {
      for (const double rate : {1e-2, 2e-2}) {
        const auto step = [&](nn::Sequential& model) {
          const auto optimizer = std::make_shared<ShardedOptimizer>(
              model->parameters(), optim::AdamWOptions(rate), world);
          DataParallelOptions options;
          options.shard_parameters.assign(level == 3 ? 1 : 0, model.ptr());
          const DataParallel parallel(
              model, level == 1 ? DataParallel::Recipients(world) : *optimizer, options);
          gathered(*model, [&] { return loss_of(model, world.rank()); }).backward();
          return optimizer;
        };
        const Verification result = verify(make_model, loss_of, world, {step, adamw});
        EXPECT_EQ(result.differences.size(), rate == 1e-2 ? 0 : 4) << result.summary;
        for (const Difference& difference : result.differences) {
          EXPECT_EQ(difference.cause, Cause::Update);
          EXPECT_NEAR(difference.error, 1, 1e-3);
        }
      }
    }
  });
}

TEST(Verify, FindsAGradientThatWasNeverReduced) {
  run_ranks({3}, [](const Group& world) {
    const Warnings warnings;
    const Verification result = verify(make_model, loss_of, world, by_hand(world, [](auto&) {}));
    expect_cause(result, Cause::NeverReduced, "on ranks 0, 1 and 2. It was never reduced");
    EXPECT_EQ(result.differences.front().name, "0.weight");
    EXPECT_THAT(only(Of::Weight, result), Each(Field(&Difference::cause, Cause::Gradient)));
    EXPECT_THAT(result.summary, HasSubstr("Wrong gradients: 4. Wrong weights: 4."));
    EXPECT_EQ(warnings.lines().size(), world.rank() == 0 ? 1 : 0);
  });
}

TEST(Verify, FindsASumAndAnyOtherFactor) {
  run_ranks({3}, [](const Group& world) {
    const auto times = [&](double factor) {
      return verify(make_model, loss_of, world, by_hand(world, [&](at::Tensor& gradient) {
                      world.all_reduce(gradient.mul_(factor));
                    }));
    };
    expect_ok(times(1.0 / 3));
    expect_cause(times(1), Cause::Summed, "differs by 200% on");
    expect_cause(times(1.0 / 12), Cause::Scaled, "0.25 times");
    expect_cause(times(1.001 / 3), Cause::Scaled, "by 0.1%");
  });
}

TEST(Verify, FindsTheRankWhoseShareIsMissing) {
  for (const int ranks : {2, 4}) {
    run_ranks({ranks}, [&](const Group& world) {
      for (const int divisor : {ranks, ranks - 1}) {
        const auto reduce = [&](at::Tensor& gradient) {
          world.all_reduce(gradient.mul_(world.rank() == 1 ? 0 : 1.0 / divisor));
        };
        expect_cause(verify(make_model, loss_of, world, by_hand(world, reduce)), Cause::RankMissing,
                     "The share of rank 1 is missing.");
      }
    });
  }
}

TEST(Verify, FindsUnequalCountsEitherWayRound) {
  run_ranks({3}, [](const Group& world) {
    const auto counting_step = [&](nn::Sequential& model) {
      DataParallel parallel(model, world);
      const auto [mean, count] = counted_loss(model, world.rank());
      parallel.count_samples(count.value_or(0));
      (mean * count.value_or(0)).backward();
      return nullptr;
    };
    expect_ok(verify(make_model, counted_loss, world, {counting_step}));
    expect_cause(verify(make_model, counted_loss, world), Cause::UnequalCounts, "count_samples");
    const auto uncounted = [](auto& model, int rank) { return counted_loss(model, rank).value; };
    expect_cause(verify(make_model, uncounted, world, {counting_step}), Cause::UnequalCounts,
                 "rank 2 by 0.533 instead of 0.333");
  });
}

TEST(Verify, NamesOnlyTheParameterAndTheRankThatAreWrong) {
  run_ranks({3}, [](const Group& world) {
    const auto spoil = [&](const std::function<void(at::Tensor&)>& action) {
      const auto step = [&](nn::Sequential& model) {
        const DataParallel parallel(model, world);
        loss_of(model, world.rank()).backward();
        if (world.rank() == 2) {
          action(model->named_parameters()["2.bias"].mutable_grad());
        }
        return nullptr;
      };
      const auto differences = only(Of::Gradient, verify(make_model, loss_of, world, {step}));
      EXPECT_THAT(differences, ElementsAre(AllOf(Field(&Difference::name, "2.bias"),
                                                 Field(&Difference::ranks, ElementsAre(2)))));
      return differences.at(0).cause;
    };
    EXPECT_EQ(spoil([](at::Tensor& gradient) { gradient.reset(); }), Cause::NoGradient);
    EXPECT_EQ(spoil([](at::Tensor& gradient) { gradient[7] += 1e-3; }), Cause::Unknown);
    EXPECT_EQ(spoil([](at::Tensor& all) { all[7] = std::numeric_limits<float>::quiet_NaN(); }),
              Cause::NotFinite);
  });
}

TEST(Verify, KeepsDropoutOnWhereItCanRepeatTheMasks) {
  run_ranks({3}, [](const Group& world) {
    const Verification result = verify(with_dropout, loss_of, world);
    expect_ok(result);
    EXPECT_FALSE(result.without_dropout);
    expect_cause(verify(with_dropout, loss_of, world, by_hand(world, [](auto&) {})),
                 Cause::NeverReduced, "never reduced");
  });
}

nn::Sequential tied() {
  nn::Linear first(kWidth, kWidth);
  return nn::Sequential(first, nn::Dropout(), nn::Linear(kWidth, kWidth), nn::Tanh(), first);
}

TEST(Verify, PassesAPipelineWithDropoutAndATiedWeight) {
  run_ranks({4}, [](const Group& world) {
    for (const Shared shared : {Shared::Replicate, Shared::Transmit}) {
      const auto step = [&](nn::Sequential& model) {
        Pipeline pipeline(
            model, [](const at::Tensor& y, const at::Tensor& t) { return torch::mse_loss(y, t); },
            world, {.stages = 2, .microbatches = 4, .balance = {2, 4}, .shared = shared});
        const at::Tensor x = batch(pipeline.replica());
        pipeline.forward_backward(x, x.sin());
        return std::make_shared<ShardedOptimizer>(pipeline.parameters(), optim::AdamWOptions(1e-2),
                                                  pipeline.data_group());
      };
      // With only one dropout, micro-batches may draw the masks of the whole batch.
      const auto make = [] {
        nn::Sequential model = tied();
        model->push_back(nn::Dropout());
        return model;
      };
      const Verification result = verify(make, loss_of, world, {step, adamw, /*replicas=*/2});
      expect_ok(result);
      EXPECT_THAT(result.summary, HasSubstr("2 replicas equals that of one process, with dropout"));
    }
  });
}

TEST(Verify, FindsTheStageWhoseShareIsMissing) {
  run_ranks({2}, [](const Group& world) {
    // Two stages that never sum the weight that they share.
    const auto step = [&](nn::Sequential& model) {
      const auto layer = [&](int index) { return model->ptr<nn::LinearImpl>(index); };
      const at::Tensor x = batch(0);
      const at::Tensor hidden = world.rank() == 0
                                    ? model->ptr<nn::DropoutImpl>(1)->forward(layer(0)->forward(x))
                                    : at::empty_like(x).requires_grad_();
      world.broadcast(hidden, 0);
      if (world.rank() == 1) {
        torch::mse_loss(layer(4)->forward(layer(2)->forward(hidden).tanh()), x.sin()).backward();
      }
      const at::Tensor gradient = world.rank() == 1 ? hidden.grad() : at::empty_like(x);
      world.broadcast(gradient, 1);
      if (world.rank() == 0) {
        hidden.backward(gradient);
      }
      return nullptr;
    };
    const Verification result = verify(tied, loss_of, world, {.step = step, .replicas = 1});
    EXPECT_THAT(only(Of::Gradient, result), ElementsAre(Field(&Difference::name, "0.weight"),
                                                        Field(&Difference::name, "0.bias")));
    EXPECT_THAT(only(Of::Gradient, result),
                Each(AllOf(Field(&Difference::cause, Cause::StageMissing),
                           Field(&Difference::message, HasSubstr("the share of place 2 is")))))
        << result.summary;
  });
}

TEST(Verify, PassesSynchronisedBatchNorm) {
  run_ranks({2}, [](const Group& world) {
    const auto make = [&] {
      return nn::Sequential(nn::Linear(kWidth, kWidth), SyncBatchNorm(kWidth, world));
    };
    expect_ok(verify(make, loss_of, world));
  });
}

TEST(Verify, RefusesBadArgumentsOnAllRanksAndTheJobGoesOn) {
  run_ranks({2}, [](const Group& world) {
    const auto refusal = [&](const auto& make, const auto& loss, const Options& options) {
      return error_of<UsageError>([&] { std::ignore = verify(make, loss, world, options); });
    };
    nn::Sequential only_one = make_model();
    EXPECT_THAT(refusal([&] { return only_one; }, loss_of, {}), HasSubstr("a new model each time"));
    EXPECT_THAT(refusal(make_model, [&](auto&, int rank) { return loss_of(only_one, rank); }, {}),
                HasSubstr("nothing to compare"));
    EXPECT_THAT(refusal(make_model, [](auto& model, int) { return model->forward(batch(0)); }, {}),
                HasSubstr("a tensor of one float"));
    EXPECT_THAT(refusal(make_model, loss_of, {.replicas = 3}), HasSubstr("must divide the 2"));
    EXPECT_THAT(refusal(make_model, loss_of, {.replicas = 1}), HasSubstr("needs a step"));
    EXPECT_THAT(refusal(make_model, loss_of, {.tolerance = world.rank() - 1.0}),
                HasSubstr("tolerance of -1"));
    EXPECT_THAT(
        refusal(make_model, loss_of, {[](auto& model) { return adamw(model->parameters()); }}),
        HasSubstr("Also pass `optimizer`"));
    expect_ok(verify(make_model, loss_of, world));
  });
}

}  // namespace
}  // namespace isograd::testing

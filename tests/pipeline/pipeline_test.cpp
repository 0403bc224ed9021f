#include <isograd/isograd.h>
#include <torch/torch.h>

#include <limits>
#include <random>
#include <thread>

#include "pipeline/twins.h"

namespace isograd::testing {
namespace {

namespace nn = torch::nn;
using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr std::array kSchedules{Schedule::OneForwardOneBackward, Schedule::GPipe,
                                Schedule::Interleaved};

std::vector<at::Tensor> distinct_parameters(const nn::Sequential& tangled) {
  const std::vector<at::Tensor> all = tangled->parameters();
  return {all.begin(), all.begin() + 4};
}

class OnEachTransport : public ::testing::TestWithParam<const char*> {};
INSTANTIATE_TEST_SUITE_P(Pipeline, OnEachTransport, ::testing::Values("auto", "gloo"));

TEST_P(OnEachTransport, ThreeStagesOfTwoReplicasEqualOneProcess) {
  run_ranks({6, {{"ISOGRAD_TRANSPORT", GetParam()}}}, [](const Group& world) {
    for (const Schedule schedule : kSchedules) {
      for (const Shared shared : {Shared::Replicate, Shared::Transmit}) {
        SCOPED_TRACE(c10::str(static_cast<int>(schedule), " ", static_cast<int>(shared)));
        PipelineTwins twins(world, {.stages = 3,
                                    .microbatches = 5,
                                    .schedule = schedule,
                                    .shared = shared,
                                    .recompute = shared == Shared::Transmit,
                                    .bucket_bytes = 64,
                                    .overlap = true});
        ShardedOptimizer optimizer(twins.pipeline.parameters(), torch::optim::AdamWOptions(0.1),
                                   twins.pipeline.data_group());
        for (int step = 0; step < 3; ++step) {
          twins.clear_gradients();
          twins.expect_call(step, {503, 503});
          optimizer.step();
          twins.follow_weights();
        }
      }
    }
  });
}

TEST(Pipeline, RandomDelaysChangeNoBit) {
  run_ranks({6}, [](const Group& world) {
    std::mt19937 random(world.rank());
    const auto delay = [&](int, bool) {
      if (random() % 8 == 0) {
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 1000));
      }
    };
    for (const Schedule schedule : kSchedules) {
      for (const Shared shared : {Shared::Replicate, Shared::Transmit}) {
        PipelineTwins twins(world,
                            {.stages = 3,
                             .microbatches = 5,
                             .schedule = schedule,
                             .shared = shared,
                             .bucket_bytes = 64,
                             .overlap = true},
                            delay);
        twins.expect_call(0, {503, 503});
        const auto gradients = [&] {
          return c10::fmap(twins.pipeline.parameters(),
                           [](const at::Tensor& p) { return p.grad().clone(); });
        };
        const std::vector<at::Tensor> first = gradients();
        const auto [inputs, targets] = rows_of(twins.pipeline.replica(), 0, 503);
        for (int repeat = 0; repeat < 100; ++repeat) {
          twins.clear_gradients();
          twins.pipeline.forward_backward(inputs, targets);
          ASSERT_TRUE(std::ranges::equal(gradients(), first, &at::Tensor::equal)) << repeat;
        }
      }
    }
  });
}

TEST(Pipeline, CallsAccumulateWhateverTheirBatches) {
  for (const int stages : {1, 2, 3}) {
    run_ranks({2 * stages}, [&](const Group& world) {
      for (const Schedule schedule : kSchedules) {
        PipelineTwins twins(world, {.stages = stages, .microbatches = 3, .schedule = schedule});
        int step = 0;
        for (const std::vector<std::int64_t>& counts :
             {std::vector<std::int64_t>{8, 8}, {2, 7}, {1, 0}, {0, 40}}) {
          twins.expect_call(step++, counts);
        }
      }
    });
  }
}

TEST(Pipeline, ALossMayBeASumAndReportItsCount) {
  run_ranks({4}, [](const Group& world) {
    // Only rows whose first target is positive count, so some micro-batches have none.
    const auto loss_of = [](const at::Tensor& output, const at::Tensor& targets,
                            LossReduction reduction) {
      const at::Tensor errors =
          (output - targets).square().sum(1).masked_select(targets.select(1, 0) > 0);
      return Loss(reduction == LossReduction::Sum ? errors.sum() : errors.mean(), errors.numel());
    };
    for (const LossReduction reduction : {LossReduction::Mean, LossReduction::Sum}) {
      PipelineTwins twins(world, {.stages = 2});
      twins.pipeline = Pipeline(tangled_model(0),
                                [&](const at::Tensor& output, const at::Tensor& targets) {
                                  return loss_of(output, targets, reduction);
                                },
                                world, {.stages = 2, .microbatches = 6, .reduction = reduction});
      twins.follow_weights();
      const Rows all = rows_of(0, 0, 18);
      const at::Tensor expected =
          loss_of(twins.reference->forward(all.inputs), all.targets, LossReduction::Mean).value;
      (expected * 4).backward();
      const int replica = twins.pipeline.replica();
      const Rows own{all.inputs.chunk(2)[replica], all.targets.chunk(2)[replica]};
      EXPECT_NEAR(
          twins.pipeline.forward_backward(own.inputs, own.targets, /*loss_scale=*/4).item<double>(),
          expected.item<double>(), 1e-4);
      EXPECT_NEAR(twins.pipeline.evaluate(own.inputs, own.targets).item<double>(),
                  expected.item<double>(), 1e-4);
      EXPECT_TRUE(twins.gradients_match());

      const Pipeline::Tensors outputs = twins.pipeline.forward(own.inputs);
      ASSERT_EQ(outputs.size(), twins.pipeline.stage());
      EXPECT_TRUE(outputs.empty() ||
                  outputs[0].allclose(twins.reference->forward(own.inputs), 1e-4, 1e-5));
    }
  });
}

TEST(Pipeline, ClipsByTheNormOfAllStagesWithTiedWeightsOnce) {
  run_ranks({4}, [](const Group& world) {
    PipelineTwins twins(world, {.stages = 2});
    for (const double order : {2.0, std::numeric_limits<double>::infinity()}) {
      twins.clear_gradients();
      twins.expect_call(0, {9, 9});
      const double expected =
          nn::utils::clip_grad_norm_(distinct_parameters(twins.reference), 0.1, order);
      ASSERT_GT(expected, 0.2);
      EXPECT_NEAR(twins.pipeline.clip_grad_norm(0.1, order).item<double>(), expected, 1e-4);
      EXPECT_TRUE(twins.gradients_match());
    }
    ShardedOptimizer optimizer(twins.pipeline.parameters(), torch::optim::SGDOptions(1),
                               twins.pipeline.data_group());
    EXPECT_THAT(error_of<UsageError>([&] { optimizer.clip_grad_norm(1); }),
                HasSubstr("the pipeline's clip_grad_norm"));
  });
}

TEST(Pipeline, CopiesThatAreUpdatedDifferentlyAreRefused) {
  run_ranks({2}, [](const Group& world) {
    PipelineTwins twins(world, {});
    torch::optim::SGD optimizer(twins.pipeline.parameters(),
                                torch::optim::SGDOptions(0.1).weight_decay(0.01 * world.rank()));
    twins.expect_call(0, {4});
    optimizer.step();
    EXPECT_THAT(error_of<MismatchError>([&] { twins.expect_call(1, {4}); }),
                AllOf(HasSubstr("0.weight differ"), HasSubstr("optimizer settings")));
  });
}

TEST(Pipeline, AnExceptionReachesAllRanksAndLosesNothing) {
  run_ranks({6}, [](const Group& world) {
    for (const Schedule schedule : kSchedules) {
      int countdown = 0;
      bool in_backward = false;
      const auto probe = [&](int layer, bool backward) {
        if (layer == 2 && backward == in_backward && world.rank() % 2 == 1 && --countdown == 0) {
          throw std::logic_error("planted");
        }
      };
      const std::vector<int> balance(schedule == Schedule::Interleaved ? 6 : 3,
                                     schedule == Schedule::Interleaved ? 1 : 2);
      PipelineTwins twins(world,
                          {.stages = 3,
                           .microbatches = 4,
                           .schedule = schedule,
                           .balance = balance,
                           .bucket_bytes = 64,
                           .overlap = true},
                          probe);
      twins.expect_call(0, {8, 8});
      for (const bool backward : {false, true}) {
        for (const int microbatch : {1, 3}) {
          in_backward = backward;
          countdown = microbatch + 1;
          EXPECT_THAT(error_of<StepAbortedError>([&] { twins.expect_call(1, {8, 8}); }),
                      AllOf(HasSubstr(schedule == Schedule::Interleaved ? "Stage 2 (rank 5)"
                                                                        : "Stage 1 (rank 3)"),
                            HasSubstr(c10::str(backward ? "backward" : "forward",
                                               " of micro-batch ", microbatch, ": planted"))));
          countdown = 0;
          twins.expect_call(2, {8, 8});
        }
      }
    }
  });
}

TEST(Pipeline, AnExceptionLeavesAnotherParallelModelAlone) {
  run_ranks({4}, [](const Group& world) {
    // By layer 0, backward has reached the reducers of the later layers on its stage.
    bool throws = world.rank() == 0;
    const auto probe = [&](int layer, bool backward) {
      if (layer == 0 && backward && std::exchange(throws, false)) {
        throw std::logic_error("planted");
      }
    };
    nn::Linear other(nn::LinearOptions(1, 1).bias(false));
    const DataParallel parallel(other, world);
    // The ranks' gradients are 1 to 4, so each pass adds 2.5.
    const auto train_other = [&] { other(at::full({1, 1}, world.rank() + 1.0)).sum().backward(); };
    PipelineTwins twins(world, {.stages = 2, .balance = {3, 3}}, probe);

    train_other();
    EXPECT_THAT(error_of<StepAbortedError>([&] { twins.expect_call(0, {8, 8}); }),
                HasSubstr("(rank 0) threw in the backward"));
    ASSERT_TRUE(other->weight.grad().defined());
    EXPECT_EQ(other->weight.grad().item<float>(), 2.5);
    for (const int step : {1, 2}) {
      twins.expect_call(step, {8, 8});
      train_other();
      EXPECT_EQ(other->weight.grad().item<float>(), 2.5 * (step + 1));
    }
  });
}

TEST(Pipeline, RecomputationKeepsRandomNumbersAndStatistics) {
  run_ranks({2}, [](const Group& world) {
    std::vector<std::vector<at::Tensor>> results;
    for (const bool recompute : {false, true}) {
      torch::manual_seed(0);
      const nn::Sequential model(nn::Linear(kFeatures, kFeatures), nn::BatchNorm1d(kFeatures),
                                 nn::Dropout(), nn::ELU(nn::ELUOptions().inplace(true)),
                                 nn::Dropout(), nn::Linear(kFeatures, kFeatures));
      Pipeline pipeline(model, mean_square, world,
                        {.microbatches = 3,
                         .schedule = Schedule::GPipe,
                         .balance = {3, 3},
                         .recompute = recompute});
      const auto [inputs, targets] = rows_of(0, 0, 12);
      pipeline.forward_backward(inputs, targets);
      results.push_back(model->buffers());
      results.back().push_back(at::randn({1}));
      for (const at::Tensor& parameter : pipeline.parameters()) {
        results.back().push_back(parameter.grad());
      }
    }
    EXPECT_TRUE(std::ranges::equal(results[0], results[1], &at::Tensor::equal));
  });
}

TEST(Pipeline, FactoriesRunOnlyOnTheirStageAndCannotHideSharing) {
  run_ranks({2}, [](const Group& world) {
    nn::Linear shared(kFeatures, kFeatures);
    std::set<int> built;
    const auto own = [&](int index) {
      return [&built, index] {
        built.insert(index);
        return nn::Linear(kFeatures, kFeatures);
      };
    };
    const auto borrowing = [&] { return shared; };
    Pipeline pipeline({shared, own(1), own(2), borrowing}, mean_square, world);
    EXPECT_EQ(built, std::set{world.rank() + 1});
    const auto [inputs, targets] = rows_of(0, 0, 4);
    pipeline.forward_backward(inputs, targets);
    const at::Tensor gradient = pipeline.named_parameters()["0.weight"].grad().clone();
    world.broadcast(gradient, 0);
    EXPECT_TRUE(gradient.equal(shared->weight.grad()));

    EXPECT_THAT(error_of<UsageError>([&] { Pipeline({own(0), borrowing}, mean_square, world); }),
                HasSubstr("has not made 1.weight itself"));
  });
}

TEST(Pipeline, EachMicroBatchGetsAllOfAWholeTensor) {
  run_ranks({2}, [](const Group& world) {
    torch::manual_seed(0);
    const nn::Sequential model(nn::Linear(4, 4), nn::Linear(4, 4));
    const auto loss = [](const Pipeline::Tensors& outputs, const Pipeline::Tensors& targets) {
      return torch::mse_loss(outputs[0].matmul(targets[1]), targets[0]);
    };
    Pipeline pipeline(model, loss, world, {.microbatches = 2});
    const at::Tensor rows = torch::randn({4, 4});
    const at::Tensor mixing = torch::randn({4, 4});
    const at::Tensor expected = loss({model.ptr()->forward(rows)}, {rows, mixing});
    EXPECT_NEAR(pipeline.evaluate(rows, {rows, Whole{mixing}}).item<double>(),
                expected.item<double>(), 1e-5);
  });
}

TEST(Pipeline, BadOptionsAndBatchesAreNamedOnAllRanks) {
  run_ranks({2}, [](const Group& world) {
    const auto refusal = [&](const PipelineOptions& options) {
      return error_of<UsageError>([&] { PipelineTwins(world, options); });
    };
    EXPECT_THAT(refusal({.stages = 3}), HasSubstr("multiple of 3 ranks"));
    EXPECT_THAT(refusal({.microbatches = 0}), HasSubstr("microbatches=0"));
    EXPECT_THAT(refusal({.chunks = 2}), HasSubstr("interleaved"));
    EXPECT_THAT(refusal({.balance = {1, 1}}), HasSubstr("add up to the model's 6 layers"));
    EXPECT_THAT(refusal({.schedule = Schedule::Interleaved, .chunks = 4}),
                HasSubstr("only 6 layers"));

    PipelineTwins twins(world, {});
    const Rows rows = rows_of(0, 0, 4 + world.rank());
    EXPECT_THAT(
        error_of<UsageError>([&] { twins.pipeline.forward_backward(rows.inputs, rows.targets); }),
        HasSubstr("Rank 0 passes 4 rows, but rank 1 passes 5"));
    EXPECT_THAT(error_of<UsageError>(
                    [&] { twins.pipeline.evaluate(rows.inputs, rows_of(0, 0, 4).targets); }),
                HasSubstr("Rank 1: The batch is split along dimension 0"));
    twins.expect_call(0, {4});
    EXPECT_THAT(error_of<MismatchError>([&] {
                  PipelineTwins(world, {.balance = {2 + world.rank(), 4 - world.rank()}});
                }),
                HasSubstr("rank 1 has balance=[3, 3]"));
  });
}

TEST(Pipeline, ACheckpointResumesUnderAnotherSplitOrNone) {
  const ScratchFolder folder;
  const auto adam = torch::optim::AdamOptions(0.05).eps(1e-3);
  const auto train_alone = [&](nn::Sequential& model, torch::optim::Optimizer& optimizer,
                               int step) {
    const auto [inputs, targets] = rows_of(0, step, 12);
    optimizer.zero_grad();
    mean_square(model->forward(inputs), targets).backward();
    optimizer.step();
  };
  const std::filesystem::path path = folder.path() / "checkpoint";
  run_ranks({1}, [&](const Group&) {
    nn::Sequential model = tangled_model(0);
    torch::optim::Adam optimizer(distinct_parameters(model), adam);
    train_alone(model, optimizer, 0);
    save(path, {.model = model, .optimizer = &optimizer});
  });
  int step = 1;
  for (const auto& [ranks, options] : std::vector<std::pair<int, PipelineOptions>>{
           {6, {.stages = 3}},
           {2, {.shared = Shared::Transmit}},
           {4, {.stages = 2, .schedule = Schedule::Interleaved}}}) {
    run_ranks({ranks}, [&, &options = options](const Group& world) {
      Pipeline pipeline(tangled_model(9), mean_square, world, options);
      std::unique_ptr<torch::optim::Optimizer> optimizer =
          std::make_unique<torch::optim::Adam>(pipeline.parameters());
      if (world.size() == 6) {
        optimizer =
            std::make_unique<ShardedOptimizer>(pipeline.parameters(), adam, pipeline.data_group());
      }
      load(path, {.model = pipeline, .optimizer = optimizer.get()});
      const auto [inputs, targets] = rows_of(0, step, 12);
      pipeline.forward_backward(inputs.chunk(pipeline.replicas())[pipeline.replica()],
                                targets.chunk(pipeline.replicas())[pipeline.replica()]);
      optimizer->step();
      save(path, {.model = pipeline, .optimizer = optimizer.get()});
    });
    ++step;
  }
  run_ranks({1}, [&](const Group&) {
    nn::Sequential resumed = tangled_model(9);
    nn::Sequential expected = tangled_model(0);
    torch::optim::Adam optimizer(distinct_parameters(resumed));
    torch::optim::Adam uninterrupted(distinct_parameters(expected), adam);
    load(path, {.model = resumed, .optimizer = &optimizer});
    train_alone(resumed, optimizer, step);
    for (int each = 0; each <= step; ++each) {
      train_alone(expected, uninterrupted, each);
    }
    EXPECT_TRUE(nn::utils::parameters_to_vector(resumed->parameters())
                    .allclose(nn::utils::parameters_to_vector(expected->parameters()), 1e-3, 1e-4));
  });
}

}  // namespace
}  // namespace isograd::testing

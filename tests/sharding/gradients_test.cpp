#include <torch/torch.h>

#include "gradients/sharded_gradient.h"
#include "sharding/twins.h"

namespace isograd::testing {
namespace {

using ::testing::HasSubstr;
using Twins = ShardedTwins;
using Names = std::vector<std::string>;

/// The children "first" and "last", around one that holds the layers "x" and "y".
std::shared_ptr<Stack> mixture() {
  auto net = std::make_shared<Stack>(Names{"first", "last"});
  net->register_module("experts", std::make_shared<Stack>(Names{"x", "y"}));
  return net;
}

/// Keeps the routing inside one child.
at::Tensor through_experts(const Stack& net, const Names& experts, at::Tensor input) {
  return gathered(net.child("experts"), [&] {
    for (const std::string& expert : experts) {
      input = net.compute("experts." + expert, input);
    }
    return input;
  });
}

TEST_P(AtEveryLevel, RanksMayTakeDifferentRoutes) {
  run(3, [](const Group& world) {
    Twins twins(world, GetParam(), mixture);
    const std::vector<std::vector<Names>> routes{{{"x", "y"}, {"x", "y"}, {"x", "y"}},
                                                 {{"x"}, {"y"}, {"x"}},
                                                 {{"x", "y"}, {"y", "x"}, {}},
                                                 {{}, {}, {}},
                                                 {{"y", "y"}, {}, {"y"}}};
    for (int round = 0; round < 2; ++round) {
      for (const std::vector<Names>& by_rank : routes) {
        twins.step([&](Stack& net, int rank) {
          const at::Tensor hidden = net.layers({"first"}, rows(rank, twins.steps));
          loss_of(net.layers({"last"}, through_experts(net, by_rank[rank], hidden))).backward();
        });
      }
    }
  });
}

TEST_P(AtEveryLevel, ARankWhoseLossSkipsModulesStillTakesPart) {
  run(3, {"a", "b", "c"}, [](Twins& twins) {
    for (int step = 0; step < 3; ++step) {
      twins.step([&](Stack& net, int rank) {
        const at::Tensor input = rows(rank, step).requires_grad_();
        const at::Tensor hidden = net.layers({"a"}, input);
        const at::Tensor output = net.layers({"b", "c"}, hidden);
        const at::Tensor loss = loss_of(std::array{output, input, hidden}.at(rank));
        (&net == twins.model.get() ? twins.parallel.track(loss) : loss).backward();
      });
    }
  });
}

TEST_P(AtEveryLevel, ALayerMayBeInSeveralReentrantCheckpoints) {
  run(3, {"a", "b", "c"}, [](Twins& twins) {
    twins.step({"a", "b", "c"});
    twins.exact = false;
    for (int step = 0; step < 3; ++step) {
      twins.step([&](Stack& net, int rank) {
        const auto region = [&](const at::Tensor& input) { return net.layers({"b", "c"}, input); };
        const at::Tensor hidden = net.layers({"a"}, rows(rank, step));
        loss_of(reentrant_checkpoint(region, reentrant_checkpoint(region, hidden))).backward();
      });
    }
  });
}

TEST_P(AtEveryLevel, GradientsAccumulateWithAndWithoutNoSync) {
  run(3, {"a", "b", "c"}, [](Twins& twins) {
    twins.exact = false;
    for (const bool counted : {false, true}) {
      for (const std::string pattern : {"sss", "nns", "sns", "nss"}) {
        SCOPED_TRACE(pattern);
        const auto work = [&](Stack& net, int rank) {
          for (int pass = 0; pass < 3; ++pass) {
            const Names names = pass == 0 ? Names{"a", "b", "c"} : Names{"a", "b"};
            const at::Tensor loss = loss_of(net.layers(names, rows(rank, pass, rank + pass)));
            if (counted && &net == twins.model.get()) {
              twins.parallel.count_samples(rank + pass);
            }
            if (pattern[pass] == 'n') {
              const auto no_sync = twins.parallel.no_sync();
              loss.backward();
            } else {
              loss.backward();
            }
          }
        };
        twins.optimizer.zero_grad(/*set_to_none=*/pattern[0] == 's');
        work(*twins.model, twins.world.rank());
        twins.run_reference(work, counted ? 18 : 3);
        twins.compare_gradients();
        twins.update();
      }
    }
  });
}

TEST_P(WithShardedGradients, NarrowGradientsAccumulateIn32Bits) {
  run(2, [](const Group& world) {
    Twins twins(world, GetParam(), [] {
      auto net = std::make_shared<Stack>(Names{"a"});
      net->to(at::kBFloat16);
      return net;
    });
    const at::Tensor weight = (*twins.model)["a.weight"];
    for (const double value : {256, 1, 1}) {
      gathered(twins.model->child("a"), [&] { return (weight * value).sum(); }).backward();
    }
    EXPECT_EQ(twins.optimizer.clip_grad_norm(1e9, INFINITY).item<double>(), 258);
  });
}

TEST_P(AtEveryLevel, ParametersMayBeFrozenAndUnfrozen) {
  run(3, [](const Group& world) {
    const auto set_trainable = [](Stack& net, bool trainable) {
      for (const at::Tensor& parameter : net.child("b").parameters()) {
        parameter.set_requires_grad(trainable);
      }
    };
    Twins twins(world, GetParam(), [&] {
      auto net = std::make_shared<Stack>(Names{"a", "b", "c"});
      set_trainable(*net, false);
      return net;
    });
    for (int step = 0; step < 7; ++step) {
      set_trainable(*twins.model, step == 3 || step == 4);
      set_trainable(*twins.reference, step == 3 || step == 4);
      twins.step({"a", "b", "c"});
    }
  });
}

TEST_P(AtEveryLevel, ALayerMayBeAddedAfterWrapping) {
  run(3, {"a", "b"}, [](Twins& twins) {
    twins.step({"a", "b"});
    for (const auto& [net, optimizer] :
         {std::pair(twins.reference, twins.plain.get()), {twins.model, &twins.optimizer}}) {
      torch::manual_seed(5);
      optimizer->add_param_group(
          net->register_module("c", torch::nn::Linear(kWidth, kWidth))->parameters());
    }
    for (int step = 0; step < 3; ++step) {
      twins.step({"a", "b", "c"});
    }
  });
}

TEST_P(WithShardedGradients, EveryWayOfClearingClears) {
  run(3, {"a", "b"}, [](Twins& twins) {
    const auto work = [](Stack& net, int rank) {
      loss_of(net.layers({"a", "b"}, rows(rank, 0))).backward();
    };
    for (const bool to_none : {true, false}) {
      for (const bool by_the_module : {true, false}) {
        // One part has been sent, and one has not.
        work(*twins.model, 5);
        {
          const auto no_sync = twins.parallel.no_sync();
          work(*twins.model, 6);
        }
        by_the_module ? twins.model->zero_grad(to_none) : twins.optimizer.zero_grad(to_none);
        work(*twins.model, twins.world.rank());
        twins.run_reference(work, 3);
        twins.compare_gradients();
      }
    }
  });
}

TEST_P(WithShardedGradients, ReadingOneIsAnErrorThatNamesTheRemedy) {
  run(2, {"a"}, [](Twins& twins) {
    twins.step({"a"});
    const at::Tensor gradient = (*twins.model)["a.weight"].grad();
    for (const std::function<void()>& use : std::vector<std::function<void()>>{
             [&] { torch::nn::utils::clip_grad_norm_(twins.model->parameters(), 1); },
             [&] { torch::nn::utils::clip_grad_value_(twins.model->parameters(), 1); },
             [&] { gradient.mul_(2); }, [&] { gradient.variable_data().div_(2); },
             [&] { gradient[0].zero_(); }, [&] { (void)gradient.clone(); },
             [&] { (void)gradient.data_ptr<float>(); }}) {
      EXPECT_THAT(error_of<c10::Error>(use), HasSubstr("clip_grad_norm"));
    }
    twins.compare_gradients();
  });
}

TEST_P(WithShardedGradients, AStepAfterOnlyLocalPassesIsRefused) {
  run(2, {"a"}, [](Twins& twins) {
    {
      const auto no_sync = twins.parallel.no_sync();
      loss_of(twins.model->layers({"a"}, rows(0, 0))).backward();
    }
    EXPECT_THAT(error_of<UsageError>([&] { twins.optimizer.step(); }), HasSubstr("no_sync"));
    twins.step({"a"});
  });
}

TEST_P(WithShardedGradients, AnOverflowOnOneRankIsFoundOnAll) {
  run(3, {"a"}, [](Twins& twins) {
    const at::Tensor weight = (*twins.model)["a.weight"];
    const at::Tensor factors = at::ones({kWidth, kWidth});
    factors[-1][-1] = INFINITY;
    gathered(twins.model->child("a"), [&] { return (weight * factors).sum(); }).backward();
    at::Tensor found = at::zeros({});
    at::_amp_foreach_non_finite_check_and_unscale_({weight.grad()}, found, at::full({}, 0.5));
    EXPECT_EQ(found.item<float>(), 1);
    EXPECT_EQ(ShardedGradient::of(weight.grad())->own()[0].item<float>(), 0.5);
  });
}

TEST_P(WithShardedGradients, ABackwardThatThrowsCanBeTriedAgain) {
  run(3, {"a", "b", "c", "d"}, [](Twins& twins) {
    for (const std::vector<int>& throwers : {std::vector{1}, {0, 1, 2}, {2}}) {
      const at::Tensor hidden = twins.model->layers({"a", "b"}, rows(0, 0));
      const at::Tensor loss = loss_of(twins.model->layers({"c", "d"}, hidden));
      if (std::ranges::count(throwers, twins.world.rank()) != 0) {
        hidden.register_hook([](const at::Tensor&) { throw std::logic_error("planted"); });
        error_of<std::logic_error>([&] { loss.backward(); });
      } else {
        EXPECT_THAT(error_of<StepAbortedError>([&] { loss.backward(); }),
                    HasSubstr(c10::str("rank ", throwers[0])));
      }
      EXPECT_FALSE((*twins.model)["d.weight"].grad().defined());
      twins.step({"a", "b", "c", "d"});
    }
  });
}

TEST_P(WithShardedGradients, WholeGradientsAreFreedDuringBackward) {
  run(2, {"a", "b", "c", "d", "e", "f"}, [](Twins& twins) {
    for (int step = 0; step < 2; ++step) {
      twins.model->zero_grad();
      const at::Tensor hidden = twins.model->layers({"a"}, rows(0, 0));
      bool kept = false;
      hidden.register_hook([&](const at::Tensor&) {
        kept = ShardedGradient::of((*twins.model)["f.weight"].grad())->local.defined();
      });
      loss_of(twins.model->layers({"b", "c", "d", "e", "f"}, hidden)).backward();
      // The model fits in one bucket of the default size.
      EXPECT_EQ(kept, GetParam().options.bucket_bytes == DataParallelOptions().bucket_bytes);
    }
  });
}

TEST(ShardedGradients, TwoModelsMayBeReachedInEitherOrder) {
  run_ranks({2}, [](const Group& world) {
    const Level level{"", 2, "auto", {.bucket_bytes = 1000, .overlap = false}};
    const auto factory = [] { return std::make_shared<Stack>(Names{"a", "b"}); };
    Twins first(world, level, factory);
    Twins second(world, level, factory);
    const auto loss = [](Stack& net, int rank) {
      return loss_of(net.layers({"a", "b"}, rows(rank, 0)));
    };
    const at::Tensor earlier = loss(*(world.rank() == 0 ? first : second).model, world.rank());
    (earlier + loss(*(world.rank() == 0 ? second : first).model, world.rank())).backward();
    for (Twins* twins : {&first, &second}) {
      twins->run_reference([&](Stack& net, int rank) { loss(net, rank).backward(); }, 2);
      twins->compare_gradients();
    }
  });
}

TEST_P(AtEveryLevel, AResizeIsRefusedBeforeAnyMemoryIsTouched) {
  for (const std::int64_t size : {3, 50'000}) {
    for (const bool before_update : {false, true}) {
      run(3, {"a", "b"}, [&](Twins& twins) {
        twins.step({"a", "b"});
        const at::Tensor weight = (*twins.model)["b.weight"];
        const auto backward = [&] {
          twins.model->zero_grad();
          const at::Tensor sum = gathered(twins.model->child("b"), [&] { return weight.sum(); });
          twins.parallel.track(loss_of(twins.model->layers({"a"}, rows(0, 0)) + sum)).backward();
        };
        const std::string message = error_of<UsageError>([&] {
          before_update ? backward() : weight.set_data(at::ones({size, 2}));
          before_update ? weight.set_data(at::ones({size, 2})) : backward();
          twins.optimizer.step();
        });
        EXPECT_THAT(message, ::testing::HasSubstr("has been resized"));
      });
    }
  }
}

TEST(ShardedGradients, ARankThatHasRunOutJoinsTheOthersSteps) {
  run_ranks({3}, [](const Group& world) {
    Twins twins(world, {"", 2, "auto", {.bucket_bytes = 1000}},
                [] { return std::make_shared<Stack>(Names{"a", "b"}); });
    const auto work = [&](Stack& net, int rank) {
      if (twins.steps <= rank) {
        loss_of(net.layers({"a", "b"}, rows(rank, twins.steps))).backward();
      }
    };
    const auto update = [&] {
      twins.run_reference(work, 3 - twins.steps);
      twins.compare_gradients();
      twins.update();
      twins.model->zero_grad();
    };
    while (twins.steps <= world.rank()) {
      work(*twins.model, world.rank());
      update();
    }
    twins.parallel.join(update);
    EXPECT_EQ(twins.steps, 3);
  });
}

TEST(ShardedGradients, SeveralOptimizersShareAModelWithAPlainOne) {
  run_ranks({3}, [](const Group& world) {
    const auto model = std::make_shared<Stack>(Names{"a", "b", "c"});
    ShardedOptimizer first(model->child("a").parameters(), torch::optim::SGDOptions(1), world);
    ShardedOptimizer second(model->child("b").parameters(), torch::optim::SGDOptions(1), world);
    const DataParallel parallel(model, {first, second});
    const at::Tensor before = torch::nn::utils::parameters_to_vector(model->parameters()).detach();
    (torch::nn::utils::parameters_to_vector(model->parameters()).sum() * world.rank()).backward();
    EXPECT_NE(ShardedGradient::of((*model)["b.weight"].grad()), nullptr);
    first.step();
    second.step();
    torch::optim::SGD(model->child("c").parameters(), 1).step();
    EXPECT_TRUE(torch::nn::utils::parameters_to_vector(model->parameters()).equal(before - 1));
  });
}

}  // namespace
}  // namespace isograd::testing

#include <torch/torch.h>

#include <limits>
#include <ranges>
#include <sstream>

#include "sharding/torch_optimizer.h"
#include "sharding/twins.h"

namespace isograd::testing {
namespace {

namespace optim = torch::optim;
using ::testing::AllOf;
using ::testing::HasSubstr;
using Twins = ShardedTwins;

/// Scales each tensor's step by its norm, so a slice would give another result.
class Lars final : public optim::Optimizer {
 public:
  explicit Lars(const Twins::Groups& groups, bool coupled = false)
      : Optimizer(groups, std::make_unique<optim::SGDOptions>(0.1)), coupled_(coupled) {}

  at::Tensor step(LossClosure /*closure*/) override {
    const torch::NoGradGuard no_grad;
    double norm = 0;
    for (optim::OptimizerParamGroup& group : param_groups()) {
      for (const at::Tensor& parameter : group.params() | std::views::reverse) {
        if (parameter.grad().defined()) {
          norm = parameter.grad().norm().item<double>() + (coupled_ ? norm : 0);
          parameter.sub_(parameter.grad() * parameter.norm() / norm, group.options().get_lr());
        }
      }
    }
    return {};
  }

 private:
  bool coupled_;
};

Twins::Training lars(bool coupled = false) {
  return {std::make_shared<optim::SGDOptions>(0.1),
          [=](const Twins::Groups& groups) { return std::make_unique<Lars>(groups, coupled); },
          true};
}

Twins::Training adamw() {
  return Twins::with<optim::AdamW>(optim::AdamWOptions(0.05).weight_decay(0.3).eps(1e-3));
}

TEST_P(AtEveryLevel, EachOptimizerFollowsItsPlainForm) {
  run(3, [](const Group& world) {
    for (const Twins::Training& training :
         {Twins::momentum(), adamw(), lars(), Twins::with<optim::SGD>(optim::SGDOptions(0.1)),
          Twins::with<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).nesterov(true)),
          Twins::with<optim::SGD>(optim::SGDOptions(0.1).momentum(0.9).dampening(0.5)),
          Twins::with<optim::Adam>(
              optim::AdamOptions(0.05).weight_decay(0.1).amsgrad(true).eps(1e-3)),
          Twins::with<optim::RMSprop>(
              optim::RMSpropOptions(0.01).momentum(0.5).centered(true).eps(1e-3)),
          Twins::with<optim::Adagrad>(
              optim::AdagradOptions(0.05).initial_accumulator_value(0.1))}) {
      Twins twins(
          world, GetParam(), [] { return std::make_shared<Stack>(Stack({"a", "b"})); }, training);
      for (int step = 0; step < 4; ++step) {
        twins.step({"a", "b"});
      }
    }
  });
}

TEST(ShardedOptimizer, LongSlicesGetTheBitsOfAWholeUpdate) {
  // These make pieces end anywhere in a slice, and a call long enough to pass the cache by.
  for (const char* chunk : {"4800", "262144"}) {
    run_ranks({3, {{"ISOGRAD_CHUNK_BYTES", chunk}}}, [](const Group& world) {
      const Group alone = world.split(world.rank());
      const auto train = [&](const Group& group, const optim::OptimizerOptions& options) {
        torch::manual_seed(0);
        torch::nn::ParameterList model;
        for (const std::int64_t size : {7, 200003, 4101, 3300001, 5, 400009}) {
          model->append(torch::randn({size}).requires_grad_());
        }
        ShardedOptimizer optimizer(model->parameters(), options, group);
        const DataParallel parallel(model, optimizer);
        for (int step = 0; step < 3; ++step) {
          optimizer.zero_grad();
          at::Tensor loss = torch::zeros({});
          for (const at::Tensor& parameter : model->parameters()) {
            // Their mean is exact, and that of rank 0.
            const int shard_size = group.size() == 1 ? 0 : ((world.rank() + 1) % 3) - 1;
            loss = loss +
                   (parameter * (torch::randint(-99, 99, parameter.sizes()) + shard_size)).sum();
          }
          loss.backward();
          optimizer.step();
        }
        return torch::cat(model->parameters());
      };
      const auto expect_equal = [&](const optim::OptimizerOptions& options) {
        EXPECT_TRUE(train(world, options).equal(train(alone, options)));
      };
      expect_equal(optim::SGDOptions(0.1).momentum(0.9).dampening(0.5));
      expect_equal(optim::AdamWOptions(0.1).amsgrad(true));
    });
  }
}

TEST_P(AtEveryLevel, SixteenRanksMayOutnumberTensorsAndElements) {
  run(16, [](const Group& world) {
    const auto tiny = [] {
      auto net = std::make_shared<Stack>();
      net->register_module("a", torch::nn::Linear(3, 3));
      return net;
    };
    Twins linear(world, GetParam(), tiny, Twins::with<optim::Adam>(optim::AdamOptions(0.1)));
    const std::vector<std::string> seven{"a", "b", "c", "d", "e", "f", "g"};
    Twins fourteen(world, GetParam(), [&] { return std::make_shared<Stack>(seven); }, adamw());
    for (int step = 0; step < 2; ++step) {
      linear.step([&](Stack& net, int rank) {
        loss_of(net.layers({"a"}, rows(rank, step).narrow(1, 0, 3))).backward();
      });
      fourteen.step(seven);
    }
  });
}

TEST_P(AtEveryLevel, AParameterWithNoGradientKeepsItsWeightsAndState) {
  run(
      2, {"a", "head"},
      [](Twins& twins) {
        twins.step({"a", "head"});
        twins.step({"a"});
        twins.step({"a"});
        // Its next update shows whether its count of steps stood still.
        twins.step({"a", "head"});
      },
      adamw());
}

TEST_P(AtEveryLevel, ZeroedGradientsStillDecayTheirWeights) {
  run(
      3, {"a", "head"},
      [](Twins& twins) {
        twins.step({"a", "head"});
        twins.optimizer.zero_grad(/*set_to_none=*/false);
        loss_of(twins.model->layers({"a"}, rows(twins.world.rank(), 1))).backward();
        twins.run_reference(
            [](Stack& net, int rank) {
              (loss_of(net.layers({"a"}, rows(rank, 1))) +
               (0 * loss_of(net.layers({"head"}, rows(0, 0)))))
                  .backward();
            },
            3);
        twins.compare_gradients();
        twins.update();
      },
      adamw());
}

TEST_P(AtEveryLevel, FollowsGroupsSchedulersAndClosures) {
  for (Twins::Training training : {Twins::momentum(), lars()}) {
    training.groups = [](Stack& net) {
      Twins::Groups groups{net.child("a").parameters()};
      groups.emplace_back(net.child("b").parameters(), std::make_unique<optim::SGDOptions>(0.2));
      return groups;
    };
    run(
        3, {"a", "b", "c"},
        [](Twins& twins) {
          optim::StepLR own(twins.optimizer, 1, 0.5);
          optim::StepLR other(*twins.plain, 1, 0.5);
          for (int step = 0; step < 5; ++step) {
            if (step == 2) {
              twins.optimizer.add_param_group(twins.model->child("c").parameters());
              twins.plain->add_param_group(twins.reference->child("c").parameters());
            }
            twins.step({"a", "b", "c"});
            own.step();
            other.step();
          }
          const at::Tensor loss = twins.optimizer.step([&] {
            twins.optimizer.zero_grad();
            at::Tensor value = loss_of(twins.model->layers({"a"}, rows(0, 0)));
            value.backward();
            return value;
          });
          EXPECT_TRUE(loss.allclose(loss_of(twins.reference->layers({"a"}, rows(0, 0)))));
        },
        training);
  }
}

TEST_P(AtEveryLevel, ClipsByTheNormOfAllRanks) {
  run(4, [](const Group& world) {
    Twins::Training training = Twins::momentum();
    training.groups = [](Stack& net) {
      return Twins::Groups{net.child("a").parameters(), std::vector{net["scalar"]}};
    };
    Twins twins(
        world, GetParam(),
        [] {
          auto net = std::make_shared<Stack>(Stack({"a"}));
          net->register_parameter("scalar", at::full({}, 1.5));
          return net;
        },
        training);
    for (const double order : {2.0, 1.0, std::numeric_limits<double>::infinity()}) {
      const auto work = [](Stack& net, int rank) {
        loss_of(net.layers({"a"}, rows(rank, 0)) * net["scalar"]).backward();
      };
      twins.model->zero_grad();
      work(*twins.model, world.rank());
      twins.run_reference(work, world.size());
      const double expected =
          torch::nn::utils::clip_grad_norm_(twins.reference->parameters(), 0.5, order);
      ASSERT_GT(expected, 1);
      EXPECT_NEAR(twins.optimizer.clip_grad_norm(0.5, order).item<double>(), expected,
                  expected * 1e-5);
      twins.exact = false;
      twins.compare_gradients();
      twins.update();
    }
  });
}

TEST_P(AtEveryLevel, KeepsStridesDtypesAndTies) {
  run(3, [](const Group& world) {
    Twins twins(world, GetParam(), [] {
      auto net = std::make_shared<Stack>(Stack({"a"}));
      const auto odd = net->register_module("odd", std::make_shared<torch::nn::Module>());
      odd->register_parameter("filter",
                              at::randn({40, 30, 3, 3}).contiguous(at::MemoryFormat::ChannelsLast));
      odd->register_parameter("point", at::randn({8, 30, 1, 1}).to(at::MemoryFormat::ChannelsLast));
      odd->register_parameter("turned", at::randn({90, kWidth}).t());
      odd->register_parameter("complex", at::randn({9000}, at::kComplexFloat));
      odd->register_parameter("double", at::randn({9000}, at::kDouble));
      odd->register_parameter("empty", at::randn({0, 3}));
      odd->register_parameter("frozen", at::randn({9000}, at::kHalf), /*requires_grad=*/false);
      odd->register_parameter("tied", (*net)["a.bias"]);
      return net;
    });
    twins.exact = false;  // LibTorch divides a complex number by a real one as by a complex one.
    for (int step = 0; step < 3; ++step) {
      twins.step([&](Stack& net, int rank) {
        const at::Tensor hidden = net.layers({"a"}, rows(rank, step)).sum();
        gathered(net.child("odd"), [&] {
          at::Tensor loss = at::zeros({}, at::kDouble);
          for (const at::Tensor& parameter : net.child("odd").parameters()) {
            loss = loss + (parameter * (rank + 1)).abs().sin().sum();
          }
          return (loss + hidden) / 100;
        }).backward();
      });
    }
  });
}

TEST_P(AtEveryLevel, SmallUpdatesOfNarrowWeightsAddUp) {
  run(3, [](const Group& world) {
    for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
      Twins twins(
          world, GetParam(),
          [&] {
            auto net = std::make_shared<Stack>(Stack({"a"}));
            net->to(dtype);
            (*net)["a.weight"].detach().fill_(1);
            return net;
          },
          Twins::with<optim::SGD>(optim::SGDOptions(1.0 / 8192)));
      const auto step = [&] {
        twins.optimizer.zero_grad();
        gathered(twins.model->child("a"), [&] {
          return (*twins.model)["a.weight"].sum();
        }).backward();
        twins.optimizer.step();
        return gathered(*twins.model, [&] { return (*twins.model)["a.weight"].detach(); });
      };
      for (int count = 1; count < 64; ++count) {
        step();
      }
      EXPECT_TRUE(step().eq(1 - (64.0 / 8192)).all().item<bool>());

      // Weights that are loaded or edited take the place of their masters.
      gathered(*twins.model, [&] { (*twins.model)["a.weight"].variable_data().fill_(3); });
      EXPECT_TRUE(step().eq(3).all().item<bool>());
    }
  });
}

TEST_P(AtEveryLevel, AGraphFromBeforeTheStepIsRefused) {
  run(2, {"a", "b"}, [](Twins& twins) {
    twins.step({"a", "b"});
    const at::Tensor loss = loss_of(twins.model->layers({"a", "b"}, rows(0, 0)));
    twins.optimizer.step();
    EXPECT_THAT(error_of<c10::Error>([&] { loss.backward(); }), HasSubstr("inplace operation"));
  });
}

TEST(ShardedOptimizer, KeepsOnlyItsShareOfTheState) {
  run_ranks({4}, [](const Group& world) {
    const at::Tensor table = at::zeros({1000, 64}).requires_grad_();
    ShardedOptimizer optimizer({table}, optim::AdamOptions(), world);
    table.sum().backward();
    optimizer.step();
    EXPECT_EQ(view_of(optimizer)->states()[0]["exp_avg"].toTensor().numel(), 16000);
  });
}

TEST(ShardedOptimizer, NamesASettingThatDiffers) {
  for (const bool from_the_start : {true, false}) {
    run_ranks({3}, [&](const Group& world) {
      const at::Tensor weight = at::zeros({5}).requires_grad_();
      const double lr = world.rank() == 2 ? 0.25 : 0.5;
      const std::string message = error_of<MismatchError>([&] {
        ShardedOptimizer optimizer({weight}, optim::AdamOptions(from_the_start ? lr : 1), world);
        optimizer.param_groups()[0].options().set_lr(lr);
        weight.sum().backward();
        optimizer.step();
      });
      EXPECT_THAT(message, AllOf(HasSubstr("rank 0 has lr=0.5 in group 0"),
                                 HasSubstr("rank 2 has lr=0.25")));
      EXPECT_TRUE(weight.eq(0).all().item<bool>());
    });
  }
}

TEST(ShardedOptimizer, NamesAGradientThatOneRankLacks) {
  run_ranks({2}, [](const Group& world) {
    const at::Tensor weight = at::zeros({5}).requires_grad_();
    ShardedOptimizer optimizer({weight}, optim::AdamOptions(), world);
    if (world.rank() == 0) {
      weight.sum().backward();
    }
    EXPECT_THAT(error_of<MismatchError>([&] { optimizer.step(); }),
                HasSubstr("rank 1 has no gradient for parameter 0 of group 0"));
  });
}

TEST(ShardedOptimizer, RefusesWhatItCannotDo) {
  run_ranks({2}, [](const Group& world) {
    const std::vector parameters{at::zeros({5}).requires_grad_()};
    EXPECT_THAT(
        error_of<UsageError>([&] { ShardedOptimizer(parameters, optim::LBFGSOptions(), world); }),
        HasSubstr("LBFGS needs all parameters at once"));
    EXPECT_THAT(error_of<UsageError>([&] {
                  ShardedOptimizer(parameters, optim::SGDOptions(0.1), world, lars(true).plain);
                }),
                HasSubstr("Lars needs all parameters at once"));
    EXPECT_THAT(
        error_of<c10::Error>([&] { ShardedOptimizer(parameters, optim::AdamOptions(-1), world); }),
        HasSubstr("learning rate"));

    ShardedOptimizer optimizer(parameters, optim::AdamOptions(), world);
    std::ostringstream file;
    EXPECT_THAT(error_of<UsageError>([&] { torch::save(optimizer, file); }),
                HasSubstr("isograd::save"));
    EXPECT_THAT(error_of<UsageError>([&] { optimizer.clip_grad_norm(1, 0); }),
                HasSubstr("norm_type"));
    optimizer.add_param_group(parameters);
    EXPECT_THAT(error_of<UsageError>([&] { optimizer.step(); }), HasSubstr("earlier group"));
  });
}

}  // namespace
}  // namespace isograd::testing

#include <torch/torch.h>

#include "sharding/sharded_param.h"
#include "sharding/twins.h"

namespace isograd::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Twins = ShardedTwins;
using Names = std::vector<std::string>;

Names gathered_children(const Stack& net) {
  Names names;
  for (const auto& child : net.named_children()) {
    if (!is_sealed(child.value()->parameters().front())) {
      names.push_back(child.key());
    }
  }
  return names;
}

TEST_P(WithShardedParameters, OnlyTheModuleInUseIsGathered) {
  run(3, {"a", "b", "c"}, [](Twins& twins) {
    const Stack& net = *twins.model;
    for (int step = 0; step < 3; ++step) {
      std::vector<Names> seen;
      at::Tensor hidden = rows(0, 0);
      for (const char* name : {"a", "b", "c"}) {
        hidden = gathered(net.child(name), [&] {
          seen.push_back(gathered_children(net));
          const at::Tensor inner = net.compute(name, hidden);
          inner.register_hook([&](const at::Tensor&) { seen.push_back(gathered_children(net)); });
          return inner * 2;
        });
      }
      seen.push_back(gathered_children(net));
      hidden.sum().backward();
      seen.push_back(gathered_children(net));
      EXPECT_THAT(seen, ElementsAre(Names{"a"}, Names{"b"}, Names{"c"}, Names{}, Names{"c"},
                                    Names{"b"}, Names{"a"}, Names{}));
    }
  });
}

TEST_P(WithShardedParameters, UsingAReleasedWeightIsAnError) {
  run(2, {"a"}, [](Twins& twins) {
    const at::Tensor weight = (*twins.model)["a.weight"];
    at::Tensor view;
    gathered(*twins.model, [&] { view = weight.detach().t()[3]; });
    for (const std::function<void()>& use : std::vector<std::function<void()>>{
             [&] { (void)weight.sum(); }, [&] { (void)view.clone(); }, [&] { view.fill_(1); },
             [&] { (void)twins.model->compute("a", rows(0, 0)); },
             [&] { twins.model->to(at::kDouble); }, [&] { (void)c10::str(weight); }}) {
      EXPECT_THAT(error_of<c10::Error>(use),
                  AllOf(HasSubstr("The parameter a."), HasSubstr("released")));
    }
    twins.step({"a"});
  });
}

TEST_P(WithShardedParameters, AnotherOrderNamesTheModules) {
  run(3, {"a", "b", "c"}, [](Twins& twins) {
    twins.step({"a", "b", "c"});
    twins.step({"a", "b", "c"});
    const Names names = twins.world.rank() == 2 ? Names{"a", "c", "b"} : Names{"a", "b", "c"};
    EXPECT_THAT(error_of<MismatchError>([&] { (void)twins.model->layers(names, rows(0, 0)); }),
                HasSubstr("rank 0 calls the module b, rank 2 calls the module c"));
  });
}

TEST_P(WithShardedParameters, TheOrderMayChangeOnAllRanks) {
  run(3, {"a", "b", "c"}, [](Twins& twins) {
    twins.exact = false;
    for (const Names& names : {Names{"a", "b", "c"},
                               {"a", "b", "c"},
                               {"a", "c", "b"},
                               {"c"},
                               {"b", "b", "a", "b"},
                               {"a", "b", "c"}}) {
      twins.step(names);
      // An evaluation leaves a prefetch behind, which the next update must not outdate.
      const torch::NoGradGuard no_grad;
      for (int batch = 0; batch < 2; ++batch) {
        EXPECT_TRUE(twins.model->layers(names, rows(0, 0))
                        .equal(twins.reference->layers(names, rows(0, 0))));
      }
      twins.update();
    }
  });
}

TEST_P(WithShardedParameters, ResultsMayBeViewsOfWeightsOrChangedInPlace) {
  run(3, {"a", "b", "c"}, [](Twins& twins) {
    for (int step = 0; step < 2; ++step) {
      twins.step([&](Stack& net, int rank) {
        const auto [table, nothing] = gathered(net.child("a"), [&] {
          return std::tuple(std::vector{net["a.weight"].narrow(0, 0, 3)},
                            std::optional<at::Tensor>());
        });
        const at::Tensor hidden = gathered(net.child("b"), [&] {
          return (table[0] + rows(rank, step)).mm(net["b.weight"]).view({3, 1, kWidth});
        });
        loss_of(net.layers({"c"}, hidden.relu_())).backward();
      });
    }
  });
}

TEST_P(WithShardedParameters, AGradientPenaltyGoesThroughTheWeightsTwice) {
  run(3, {"a", "b"}, [](Twins& twins) {
    for (int step = 0; step < 2; ++step) {
      twins.step([&](Stack& net, int rank) {
        const at::Tensor input = rows(rank, step).requires_grad_();
        const at::Tensor slope =
            torch::autograd::grad({net.layers({"a", "b"}, input).sum()}, {input}, {},
                                  /*retain_graph=*/true, /*create_graph=*/true)[0];
        loss_of(slope).backward();
      });
      EXPECT_TRUE(gathered_children(*twins.model).empty());
    }
  });
}

TEST_P(WithShardedParameters, AnUpdateOfGatheredWeightsIsRefused) {
  run(2, {"a"}, [](Twins& twins) {
    twins.step({"a"});
    gathered(*twins.model, [&] {
      EXPECT_THAT(error_of<UsageError>([&] { twins.optimizer.step(); }), HasSubstr("gathered"));
    });
    twins.step({"a"});
  });
}

TEST_P(WithShardedParameters, ARankThatHasRunOutServesTrainingAndEvaluation) {
  run(3, {"a", "b"}, [](Twins& twins) {
    const int rank = twins.world.rank();
    const auto work = [&](Stack& net, int other) {
      if (twins.steps <= other) {
        loss_of(net.layers({"a", "b"}, rows(other, twins.steps))).backward();
      }
    };
    const auto update = [&] {
      twins.run_reference(work, 3 - twins.steps);
      twins.compare_gradients();
      twins.update();
      twins.model->zero_grad();
    };
    while (twins.steps <= rank) {
      work(*twins.model, rank);
      update();
    }
    twins.parallel.join(update);
    EXPECT_EQ(twins.steps, 3);

    const torch::NoGradGuard no_grad;
    for (int batch = rank; batch < 2; ++batch) {
      EXPECT_TRUE(twins.model->layers({"a", "b"}, rows(rank, batch))
                      .equal(twins.reference->layers({"a", "b"}, rows(rank, batch))));
    }
    twins.parallel.join([] { ADD_FAILURE() << "An evaluation has no update."; });
  });
}

TEST_P(WithShardedParameters, AnExceptionInAModuleAbortsTheStep) {
  run(3, {"a", "b", "c"}, [](Twins& twins) {
    twins.step({"a", "b", "c"});
    for (const char* name : {"a", "c"}) {
      const auto attempt = [&] {
        const at::Tensor hidden = twins.model->layers({"b"}, rows(0, 0));
        loss_of(gathered(twins.model->child(name), [&] {
          TORCH_CHECK(twins.world.rank() != 1, "out of luck");
          return twins.model->compute(name, hidden);
        })).backward();
      };
      EXPECT_THAT(twins.world.rank() == 1 ? error_of<c10::Error>(attempt)
                                          : error_of<StepAbortedError>(attempt),
                  HasSubstr(twins.world.rank() == 1 ? "out of luck" : "threw on rank 1"));
      twins.step({"a", "b", "c"});
    }
  });
}

TEST_P(WithShardedParameters, AnEditThatDiffersBetweenRanksIsNotKept) {
  run(3, {"a"}, [](Twins& twins) {
    const auto edit = [&] { (*twins.model)["a.weight"].data().add_(twins.world.rank()); };
    EXPECT_THAT(error_of<UsageError>([&] { gathered(*twins.model, edit); }),
                HasSubstr("of the module a were edited differently on ranks 0 and 1"));
    twins.step({"a"});
  });
}

TEST_P(WithShardedParameters, AModelCanBeShardedAsItIsBuilt) {
  run(3, [](const Group& world) {
    bool sharding = true;
    Twins twins(world, GetParam(), [&] {
      auto net = std::make_shared<Stack>();
      for (const char* name : {"a", "b", "c"}) {
        const torch::nn::Linear layer =
            net->register_module(name, torch::nn::Linear(kWidth, kWidth));
        if (sharding) {
          shard_parameters(*layer, world);
          EXPECT_TRUE(gathered_children(*net).empty());
          EXPECT_LT(ShardedParam::of(layer->weight)->own().numel(), kWidth * kWidth / 2);
        }
      }
      sharding = false;
      return net;
    });
    twins.step({"a", "b", "c"});
    twins.step({"a", "b", "c"});
  });
}

TEST(ShardedParameters, OutliveTheirWrapperAndOptimizer) {
  run_ranks({3}, [](const Group& world) {
    torch::manual_seed(0);
    const auto net = std::make_shared<Stack>(Names{"a", "b"});
    const at::Tensor expected = net->layers({"a", "b"}, rows(0, 0));
    for (int round = 0; round < 2; ++round) {
      {
        ShardedOptimizer optimizer(net->parameters(), torch::optim::SGDOptions(1), world);
        const DataParallel parallel(net, optimizer, {.shard_parameters = net->children()});
      }
      EXPECT_TRUE(net->layers({"a", "b"}, rows(0, 0)).equal(expected));
    }
  });
}

TEST(ShardedParameters, NeedAnOptimizerAndModulesOfTheModel) {
  run_ranks({2}, [](const Group& world) {
    const auto net = std::make_shared<Stack>(Names{"a", "b"});
    EXPECT_THAT(error_of<UsageError>(
                    [&] { DataParallel(net, world, {.shard_parameters = net->children()}); }),
                HasSubstr("needs a ShardedOptimizer"));
    ShardedOptimizer optimizer(net->parameters(), torch::optim::SGDOptions(1), world);
    EXPECT_THAT(error_of<UsageError>([&] {
                  DataParallel(net, optimizer, {.shard_parameters = {std::make_shared<Stack>()}});
                }),
                HasSubstr("not a module of the model"));
    EXPECT_THAT(
        error_of<UsageError>([&] { DataParallel(std::make_shared<Stack>(Names{"a"}), optimizer); }),
        HasSubstr("none of this model's parameters"));
    EXPECT_THAT(error_of<MismatchError>([&] {
                  DataParallel(net, optimizer,
                               {.shard_parameters = {net->children()[world.rank()]}});
                }),
                HasSubstr("rank 1 has the module b in shard_parameters"));
  });
}

}  // namespace
}  // namespace isograd::testing

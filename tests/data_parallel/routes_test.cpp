// Which parameters get gradients, how often, and in what order.

#include <torch/autograd.h>

#include "data_parallel/twins.h"

namespace isograd::testing {
namespace {

using Names = std::vector<std::string>;

/// Gives the plan a history of regular steps, so that the buckets leave early where they can.
void warm_up(Twins& twins, const Names& names) {
  for (int step = 0; step < 2; ++step) {
    twins.step([&](Net& net, int rank) { net.loss(names, batch(rank, step)).backward(); });
  }
}

TEST_P(InEveryMode, AParameterThatNoRankUsesKeepsAnUndefinedGradient) {
  run(3, {"a", "b", "never"}, [](Twins& twins) {
    warm_up(twins, {"a", "b"});
    warm_up(twins, {"a"});
    EXPECT_FALSE((*twins.model)["b"].grad().defined());
  });
}

TEST_P(InEveryMode, AGradientThatNoRankAddsToIsLeftAlone) {
  run(3, {"a", "b", "c"}, [](Twins& twins) {
    warm_up(twins, {"a", "b", "c"});
    const at::Tensor own = batch(twins.world.rank(), 9, {4, 4});
    (*twins.model)["c"].grad().copy_(own);
    twins.model->loss({"a", "b"}, batch(twins.world.rank(), 0)).backward();
    EXPECT_TRUE((*twins.model)["c"].grad().equal(own));
  });
}

TEST_P(InEveryMode, RanksMayTakeRandomRoutes) {
  const Names names{"a", "b", "c", "d", "e"};
  run(3, names, [&](Twins& twins) {
    warm_up(twins, names);
    for (int step = 0; step < 12; ++step) {
      twins.step([&](Net& net, int rank) {
        const at::Tensor order = batch(rank, step, {5}).argsort();
        Names route;
        for (int i = 0; i <= (rank + step) % 4; ++i) {
          route.push_back(names[order[i].item<int>()]);
        }
        net.loss(route, batch(rank, step)).backward();
      });
    }
  });
}

TEST_P(InEveryMode, RanksMayUseParametersInOppositeOrders) {
  run(2, {"a", "b", "c"}, [](Twins& twins) {
    for (int step = 0; step < 3; ++step) {
      twins.step([&](Net& net, int rank) {
        net.loss(rank == 0 ? Names{"a", "b", "c"} : Names{"c", "b", "a"}, batch(rank, step))
            .backward();
      });
    }
  });
}

TEST_P(InEveryMode, AParameterUsedOnlyUnderNoSyncIsAveragedToo) {
  run(3, {"a", "b"}, [](Twins& twins) {
    warm_up(twins, {"b", "a"});
    for (int step = 0; step < 2; ++step) {
      twins.step([&](Net& net, int rank) {
        {
          const auto no_sync = twins.parallel.no_sync();
          net.loss({"a"}, batch(rank, step)).backward();
        }
        net.loss({"b"}, batch(rank, step + 10)).backward();
      });
    }
  });
}

TEST_P(InEveryMode, NoSyncSendsNothing) {
  run(2, {"a"}, [](Twins& twins) {
    if (twins.world.rank() == 1) {
      const auto no_sync = twins.parallel.no_sync();
      twins.model->loss({"a"}, batch(1, 0)).backward();
      twins.reference->loss({"a"}, batch(1, 0)).backward();
      twins.compare();
    }
    twins.world.barrier();
  });
}

TEST_P(InEveryMode, ARankWhoseLossTouchesNoParameterTakesPart) {
  run(3, {"a", "b"}, [](Twins& twins) {
    for (int step = 0; step < 3; ++step) {
      twins.step([&](Net& net, int rank) {
        // Rank 1's loss has a graph, and rank 2's has none.
        const at::Tensor input = batch(rank, step).requires_grad_(rank == 1);
        const at::Tensor loss = net.loss(rank == 0 ? Names{"a", "b"} : Names{}, input);
        if (&net == twins.model.get()) {
          twins.parallel.track(loss).backward();
        } else if (rank == 0) {
          loss.backward();
        }
      });
    }
  });
}

TEST_P(InEveryMode, AGradientMayArriveTwice) {
  run(3, {"a", "b", "c"}, [](Twins& twins) {
    warm_up(twins, {"c", "b", "a"});
    twins.exact = false;
    // At first only rank 1's second contribution is late.
    for (int step = 0; step < 3; ++step) {
      twins.step([&](Net& net, int rank) {
        const auto layer = [&](const at::Tensor& x) { return net.layer("a", x); };
        at::Tensor hidden = net.layer("b", net.layer("c", batch(rank, step)));
        if (step > 0 || rank == 1) {
          hidden = reentrant_checkpoint(layer, hidden);
        }
        reentrant_checkpoint(layer, hidden).square().sum().backward();
      });
    }
  });
}

TEST_P(InEveryMode, NestedCheckpointsEndWithTheOutermostBackward) {
  run(3, {"a", "b", "c"}, [](Twins& twins) {
    for (int step = 0; step < 3; ++step) {
      twins.step([&](Net& net, int rank) {
        const auto layer = [&](const char* name) {
          return [&net, name](const at::Tensor& x) { return net.layer(name, x); };
        };
        const auto inner = [&](const at::Tensor& x) {
          return reentrant_checkpoint(layer("c"), reentrant_checkpoint(layer("b"), x));
        };
        reentrant_checkpoint(inner, reentrant_checkpoint(layer("a"), batch(rank, step)))
            .sum()
            .backward();
      });
    }
  });
}

TEST_P(InEveryMode, AGradientPenaltyEndsNoStepOfItsOwn) {
  run(3, {"a", "b"}, [](Twins& twins) {
    for (int step = 0; step < 3; ++step) {
      twins.step([&](Net& net, int rank) {
        const at::Tensor input = batch(rank, step).requires_grad_();
        const at::Tensor loss = net.loss({"a", "b"}, input);
        const auto slopes = torch::autograd::grad({loss}, {input, net["a"]}, {}, true, true);
        (loss + slopes[0].square().sum() + slopes[1].sum()).backward();
      });
    }
  });
}

TEST_P(InEveryMode, TwoModelsShareABackwardInAnyOrder) {
  run(3, {"a", "b"}, [](Twins& first) {
    Twins second(first.world, GetParam().options,
                 [] { return std::make_shared<Net>(Names{"c", "d"}); });
    const auto work = [](Net& generator, Net& critic, int rank, int step) {
      const at::Tensor input = batch(rank, step);
      (rank == 1 ? generator.loss({"a", "b"}, critic.layer("d", critic.layer("c", input)))
                 : critic.loss({"c", "d"}, generator.layer("b", generator.layer("a", input))))
          .backward();
    };
    for (int step = 0; step < 3; ++step) {
      first.model->zero_grad();
      second.model->zero_grad();
      work(*first.model, *second.model, first.world.rank(), step);
      first.run_reference([&](Net& net, int rank) { work(net, *second.reference, rank, step); }, 3);
      first.compare();
      second.run_reference([&](Net& net, int rank) { work(*first.reference, net, rank, step); }, 3);
      second.compare();
      first.update();
      second.update();
    }
  });
}

}  // namespace
}  // namespace isograd::testing

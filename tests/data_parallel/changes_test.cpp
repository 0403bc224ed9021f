// The model, or its gradients, change after wrapping.

#include <torch/nn/modules/linear.h>
#include <torch/utils.h>

#include "data_parallel/twins.h"

namespace isograd::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

void backward_through(Net& net, const std::vector<std::string>& names, int rank, int step) {
  net.loss(names, batch(rank, step)).backward();
}

void train(Twins& twins, const std::vector<std::string>& names, int steps = 3) {
  for (int step = 0; step < steps; ++step) {
    twins.step([&](Net& net, int rank) { backward_through(net, names, rank, step); });
  }
}

std::shared_ptr<Net> with_head() {
  auto net = std::make_shared<Net>(std::vector<std::string>{"a", "b"});
  net->register_module("head", torch::nn::Linear(4, 4));
  return net;
}

void replace_head(Net& net) {
  net.replace_module("head", torch::nn::Linear(4, 4));
}

TEST_P(InEveryMode, ParametersMayBeUnfrozenAndFrozenAgain) {
  const auto factory = [] {
    auto net = std::make_shared<Net>(std::vector<std::string>{"backbone", "a", "b"});
    (*net)["backbone"].set_requires_grad(false);
    return net;
  };
  run(3, factory, [](Twins& twins) {
    for (const bool trainable : {false, true, false, true}) {
      twins.change([&](Net& net) { net["backbone"].set_requires_grad(trainable); });
      train(twins, {"backbone", "a", "b"});
    }
  });
}

TEST_P(InEveryMode, AParameterMayGrowAndShrinkThroughItsData) {
  run(3, [](const Group& world) {
    const auto net = std::make_shared<torch::nn::Module>();
    const at::Tensor table = net->register_parameter("table", at::ones({100}));
    const at::Tensor bias = net->register_parameter("bias", at::ones({8}));
    DataParallel parallel(net, world, GetParam().options);
    for (const std::int64_t size : {100, 100, 50'000, 50'000, 3, 3, 4000}) {
      net->zero_grad();
      table.set_data(at::ones({size}));
      parallel.track((table.sum() + bias.sum()) * world.rank()).backward();
      EXPECT_TRUE(table.grad().equal(at::ones({size})));
      EXPECT_TRUE(bias.grad().equal(at::ones({8})));
    }
  });
}

TEST_P(InEveryMode, AFrozenModelCanBeWrappedAndSendsNothing) {
  run(2, [](const Group& world) {
    const auto net = std::make_shared<Net>(std::vector<std::string>{"a"});
    (*net)["a"].set_requires_grad(false);
    DataParallel parallel(net, world, GetParam().options);
    const DataParallel empty(std::make_shared<Net>(), world);
    if (world.rank() == 0) {
      parallel.track(net->loss({"a"}, batch(0, 0).requires_grad_())).backward();
    }
    world.barrier();
    EXPECT_FALSE((*net)["a"].grad().defined());
  });
}

TEST_P(InEveryMode, TheDtypeMayChange) {
  run(3, {"a", "b"}, [](Twins& twins) {
    train(twins, {"a", "b"});
    if (twins.world.rank() == 1) {
      twins.model->to(at::kDouble);
      twins.model->to(at::kFloat);
    }
    train(twins, {"a", "b"});
    twins.change([](Net& net) { net.to(at::kDouble); });
    train(twins, {"a", "b"});
  });
}

TEST_P(InEveryMode, ParametersMayBeReplacedAndAdded) {
  run(3, with_head, [](Twins& twins) {
    train(twins, {"a", "b", "head.weight"});
    twins.change(replace_head);
    train(twins, {"a", "b", "head.weight"});
    twins.change([](Net& net) { net.register_parameter("new", at::randn({4, 4})); });
    train(twins, {"a", "new", "b", "head.weight"});
  });
}

TEST_P(InEveryMode, AReplacementWithDifferentValuesIsAMismatch) {
  run(2, with_head, [](Twins& twins) {
    train(twins, {"a", "b", "head.weight"});
    torch::manual_seed(twins.world.rank());
    replace_head(*twins.model);
    EXPECT_THAT(error_of<MismatchError>([&] { train(twins, {"a", "b", "head.weight"}); }),
                AllOf(HasSubstr("head.weight"), HasSubstr("same values")));
  });
}

TEST_P(InEveryMode, GradientsMayBeClearedEitherWay) {
  run(3, {"a", "b", "c"}, [](Twins& twins) {
    for (int step = 0; step < 6; ++step) {
      const auto work = [&](Net& net, int rank) {
        backward_through(net, {"a", "b", "c"}, rank, step);
      };
      twins.model->zero_grad(/*set_to_none=*/step % 3 == 0);
      work(*twins.model, twins.world.rank());
      twins.run_reference(work, 3);
      twins.compare();
      twins.update();
    }
  });
}

TEST_P(InEveryMode, AHeldGradientIsNeverOverwritten) {
  run(2, {"a", "b", "c"}, [](Twins& twins) {
    std::vector<std::pair<at::Tensor, at::Tensor>> held;
    for (int step = 0; step < 4; ++step) {
      train(twins, {"a", "b", "c"}, 1);
      // One rank alone, and through another tensor on the same memory.
      if (twins.world.rank() == 1) {
        const at::Tensor row = (*twins.model)["c"].grad().detach()[1];
        held.emplace_back(row, row.clone());
      }
    }
    for (const auto& [row, values] : held) {
      EXPECT_TRUE(row.equal(values));
    }
  });
}

TEST_P(InEveryMode, AnAssignedGradientKeepsItsMemory) {
  run(2, {"a", "b"}, [](Twins& twins) {
    const at::Tensor flat = at::zeros({2, 4, 4});
    (*twins.model)["a"].mutable_grad() = flat[0];
    (*twins.model)["b"].mutable_grad() = flat[1];
    for (int step = 0; step < 3; ++step) {
      const auto work = [&](Net& net, int rank) { backward_through(net, {"a", "b"}, rank, step); };
      flat.zero_();
      work(*twins.model, twins.world.rank());
      twins.run_reference(work, 2);
      EXPECT_TRUE(flat[1].allclose((*twins.reference)["b"].grad()));
    }
  });
}

TEST(DataParallel, KeepsGradientsInOneBucketFromStepToStep) {
  run_ranks({2}, [](const Group& world) {
    Twins twins(world, {},
                [] { return std::make_shared<Net>(std::vector<std::string>{"a", "b"}); });
    const auto address = [&](const char* name) {
      return (*twins.model)[name].grad().data_ptr<float>();
    };
    train(twins, {"a", "b"}, 1);
    const float* first = address("b");
    train(twins, {"a", "b"});
    EXPECT_EQ(address("b"), first);
    EXPECT_EQ(address("a"), first + 16);
  });
}

TEST(DataParallel, AGradientHasOneOwner) {
  run_ranks({3}, [](const Group& world) {
    Twins twins(world, {}, with_head);
    train(twins, {"a", "head.weight"});
    EXPECT_THAT(
        error_of<UsageError>([&] { const DataParallel part(twins.model->children()[0], world); }),
        HasSubstr("as head.weight"));

    DataParallel again(twins.model, world);
    train(twins, {"a", "head.weight"});
    EXPECT_THAT(error_of<UsageError>([&] { twins.parallel.count_samples(1); }),
                HasSubstr("wrapped again"));
    if (world.rank() == 0) {
      const auto no_sync = again.no_sync();
      backward_through(*twins.model, {"a"}, 0, 0);
    }
    world.barrier();
  });
}

TEST(DataParallel, LeavesAnOrdinaryModelBehind) {
  run_ranks({2}, [](const Group& world) {
    Twins twins(world, {}, [] { return std::make_shared<Net>(std::vector<std::string>{"a"}); });
    train(twins, {"a"});
    {
      const DataParallel last_owner = std::move(twins.parallel);
    }
    twins.compare();
    if (world.rank() == 0) {
      backward_through(*twins.model, {"a"}, 0, 0);
      backward_through(*twins.reference, {"a"}, 0, 0);
      twins.compare();
    }
  });
}

}  // namespace
}  // namespace isograd::testing

#include <torch/csrc/jit/api/module.h>
#include <torch/torch.h>

#include <sstream>
#include <thread>

#include "data_parallel/twins.h"

namespace isograd::testing {
namespace {

/// An embedding tied to the head, around two layers. The largest gradient takes several chunks.
std::shared_ptr<Net> language_model() {
  auto net = std::make_shared<Net>();
  const at::Tensor embedding = net->register_parameter("embedding", at::randn({3001, 24}) / 4);
  net->register_module("up", torch::nn::Linear(24, 50));
  net->register_module("down", torch::nn::Linear(50, 24));
  net->register_parameter("head", embedding);
  return net;
}

void train_language_model(Twins& twins, int steps) {
  for (int step = 0; step < steps; ++step) {
    twins.step([&](Net& net, int rank) {
      const at::Tensor tokens = (batch(rank, step, {9}).abs() * 500).to(at::kLong);
      at::Tensor hidden = at::embedding(net["embedding"], tokens);
      hidden = at::linear(hidden, net["up.weight"], net["up.bias"]).tanh();
      hidden = at::linear(hidden, net["down.weight"], net["down.bias"]);
      at::cross_entropy_loss(at::linear(hidden, net["head"]), tokens.roll(1)).backward();
    });
  }
}

class Parity : public ::testing::TestWithParam<int> {
 protected:
  static void check_all_buckets(const Group& world) {
    for (const std::int64_t bucket_bytes : {1, 5000, 25 << 20}) {
      for (const bool overlap : {false, true}) {
        SCOPED_TRACE(::testing::Message() << bucket_bytes << " bytes, overlap " << overlap);
        Twins twins(world, {.bucket_bytes = bucket_bytes, .overlap = overlap}, language_model);
        train_language_model(twins, 4);
      }
    }
  }
};

TEST_P(Parity, IsBitIdenticalOnSharedMemory) {
  run_ranks({GetParam()}, [](const Group& world) {
    ASSERT_EQ(world.transport(), "shm");
    check_all_buckets(world);
  });
}

TEST_P(Parity, IsWithinRoundingOnGloo) {
  run_ranks({GetParam(), {{"ISOGRAD_TRANSPORT", "gloo"}}}, [](const Group& world) {
    ASSERT_EQ(world.transport(), "gloo");
    check_all_buckets(world);
  });
}

INSTANTIATE_TEST_SUITE_P(Ranks, Parity, ::testing::Values(1, 2, 3, 5));

TEST(DataParallel, IsBitIdenticalOnSixteenRanks) {
  run_ranks({16}, [](const Group& world) {
    Twins twins(world, {}, language_model);
    ASSERT_TRUE(twins.exact);
    train_language_model(twins, 3);
  });
}

TEST(DataParallel, SendsBucketsWhileBackwardRuns) {
  run_ranks({2}, [](const Group& world) {
    const auto net = std::make_shared<Net>(std::vector<std::string>{"a", "b", "c"});
    const DataParallel parallel(net, world, {.bucket_bytes = 64, .overlap = true});
    net->loss({"a", "b", "c"}, batch(world.rank(), 0)).backward();
    const at::Tensor mean = (*net)["c"].grad().clone();
    net->zero_grad();

    // Backward stops before the first layer until the last layer's mean has arrived.
    const at::Tensor hidden = net->layer("a", batch(world.rank(), 0));
    bool arrived = false;
    hidden.register_hook([&](const at::Tensor&) {
      for (int attempt = 0; attempt < 60000 && !arrived; ++attempt) {
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
        arrived = (*net)["c"].grad().equal(mean);
      }
    });
    net->loss({"b", "c"}, hidden).backward();
    EXPECT_TRUE(arrived);
  });
}

TEST(DataParallel, WrapsModuleHoldersAndScriptModules) {
  run_ranks({3}, [](const Group& world) {
    torch::manual_seed(world.rank());
    torch::nn::Linear linear(torch::nn::LinearOptions(1, 1).bias(false));
    torch::jit::Module script("Scale");
    script.register_parameter("weight", at::randn({1}).requires_grad_(), /*is_buffer=*/false);
    script.define("def forward(self, x):\n  return self.weight * x\n");
    const DataParallel wrapped_linear(linear, world);
    const DataParallel wrapped_script(script, world);

    const at::Tensor input = at::full({1}, 3.0 * world.rank());
    (linear(input) + script.forward({input}).toTensor()).sum().backward();
    EXPECT_EQ(linear->weight.grad().item<float>(), 3);
    EXPECT_EQ(script.attr("weight").toTensor().grad().item<float>(), 3);
  });
}

TEST(DataParallel, WorksOnAGroupThatWasSplitOff) {
  run_ranks({5}, [](const Group& world) {
    Twins twins(world.split(world.rank() % 2), {}, language_model);
    train_language_model(twins, 2 + (world.rank() % 2));
  });
}

TEST_P(InEveryMode, BuffersFollowRankZeroAndTwoForwardsShareABackward) {
  const auto factory = [] {
    auto net = std::make_shared<Net>(std::vector<std::string>{"a"});
    net->register_module("norm", torch::nn::BatchNorm1d(4));
    net->register_buffer("expanded", at::randn({4}).expand({2, 4}));
    return net;
  };
  const auto loss = [](Net& net, int rank) {
    auto& norm = *net.children()[0]->as<torch::nn::BatchNorm1d>();
    return net.loss({"a"}, norm.forward(batch(rank, 0))) +
           net.loss({"a"}, norm.forward(batch(rank, 1)));
  };
  run(3, factory, [&](Twins& twins) {
    const at::Tensor own = loss(*twins.model, twins.world.rank());
    own.backward({}, /*retain_graph=*/true);
    loss(*twins.reference, 0);
    for (const auto& buffer : twins.reference->named_buffers()) {
      EXPECT_TRUE(twins.model->named_buffers()[buffer.key()].equal(buffer.value())) << buffer.key();
    }
    twins.model->zero_grad();
    own.backward();  // The broadcast has not spoilt the graph.
    twins.run_reference([&](Net& net, int rank) { loss(net, rank).backward(); }, 3);
    twins.compare();

    if (twins.world.rank() == 0) {
      const torch::NoGradGuard no_grad;
      twins.model->eval();
      loss(*twins.model, 0);
    }
    twins.world.barrier();
  });
}

TEST(DistributedSampler, GivesEachSampleToOneRankAndReshuffles) {
  run_ranks({3}, [](const Group& world) {
    for (const std::int64_t size : {0, 2, 5, 100}) {
      DistributedSampler sampler(size, world, {.seed = 5});
      std::vector<std::vector<std::size_t>> epochs(2);
      for (auto& epoch : epochs) {
        sampler.reset();
        const at::Tensor seen = at::zeros({size}, at::kLong);
        while (const auto indices = sampler.next(2)) {
          for (const std::size_t index : *indices) {
            seen[static_cast<std::int64_t>(index)] += 1;
            epoch.push_back(index);
          }
        }
        EXPECT_EQ(epoch.size(), (size + 2 - world.rank()) / 3);
        world.all_reduce(seen);
        EXPECT_TRUE(seen.equal(at::ones({size}, at::kLong)));
      }
      if (size == 100) {
        EXPECT_NE(epochs[0], epochs[1]);
      }
    }
  });
}

TEST(DistributedSampler, ResumesWhereItWasSaved) {
  run_ranks({2}, [](const Group& world) {
    DistributedSampler sampler(50, world);
    sampler.set_epoch(3);
    sampler.next(4);
    std::stringstream stream;
    torch::save(sampler, stream);
    DistributedSampler resumed(50, world);
    torch::load(resumed, stream);
    resumed.reset();
    EXPECT_EQ(resumed.next(50), sampler.next(50));
  });
}

}  // namespace
}  // namespace isograd::testing

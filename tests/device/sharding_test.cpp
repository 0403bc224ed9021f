// Every level of sharding, with construction, forward and backward on three streams.

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <c10/core/StreamGuard.h>
#include <isograd/isograd.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim.h>

#include "comm/device_link.h"
#include "device/trial.h"
#include "sharding/unsharder.h"

namespace isograd::testing {
namespace {

constexpr std::int64_t kWidth = 100;
/// These settle the buckets and the prefetches, and fill the allocator's pools.
constexpr int kSettlingSteps = 2;

at::Tensor noise(int seed, std::int64_t rows) {
  return at::randn({rows, kWidth}, at::detail::createCPUGenerator(seed + 1));
}

struct Layers : torch::nn::Module {
  explicit Layers(c10::Device device) {
    for (int index = 0; index < 4; ++index) {
      register_module(c10::str(index), std::make_shared<Module>())
          ->register_parameter("weight", (noise(index, kWidth) / 10).to(device));
    }
  }

  [[nodiscard]] at::Tensor loss(at::Tensor input) const {
    for (const auto& layer : children()) {
      input = gathered(*layer, [&] { return input.mm(layer->parameters()[0]).tanh(); });
    }
    return loss_of(input);
  }
};

enum class Stalled : std::uint8_t { Construction, Forward, Backward, Reduction, Prefetch };

/// The stream on which the parameter's gradient or its weights travel.
c10::Stream communication_stream(Stalled stalled, const at::Tensor& parameter) {
  const DeviceLink* link =
      stalled == Stalled::Reduction
          ? Reducer::comm_of(parameter)->device_link()
          : ShardedParam::anchor_of(parameter)->unsharder->comm().device_link();
  return link->stream().value();
}

template <typename Plain, typename Options>
::testing::AssertionResult train(
    const Rank& rank, int level, Stalled stalled, const Options& options,
    const std::function<void()>& arm = [] {}) {
  const std::vector streams{rank.new_stream(), rank.new_stream(), rank.new_stream()};
  const auto move_to = [&, guard = std::make_shared<c10::StreamGuard>(streams[0])](Stalled next) {
    const c10::Stream stream = streams.at(static_cast<std::size_t>(next));
    record_event(current_stream(rank.device))->block(stream);
    guard->reset_stream(stream);
  };
  const auto model = std::make_shared<Layers>(rank.device);
  const Layers reference(at::kCPU);
  ShardedOptimizer optimizer(model->parameters(), options, rank.world);
  Plain plain(reference.parameters(), options);
  const DataParallel parallel(
      model, level == 1 ? DataParallel::Recipients(rank.world) : optimizer,
      {.bucket_bytes = 1000,
       .overlap = true,
       .shard_parameters = level == 3 ? model->children() : decltype(model->children())()});

  for (int step = 0; step <= kSettlingSteps + 1; ++step) {
    const auto batch_of = [&](int other) { return noise((1000 * step) + other + 10, 3); };
    const at::Tensor batch = batch_of(rank.world.rank()).to(rank.device);
    const auto hold = [&] {
      if (step >= kSettlingSteps) {
        arm();
        rig::hold(stalled < Stalled::Reduction
                      ? streams.at(static_cast<std::size_t>(stalled))
                      : communication_stream(stalled, model->parameters()[0]));
      }
    };
    optimizer.zero_grad();
    // The second pass adds to ranges that have values.
    for (int pass = 0; pass < 2; ++pass) {
      move_to(Stalled::Forward);
      hold();
      const at::Tensor loss = model->loss(batch);
      move_to(Stalled::Backward);
      hold();
      loss.backward();
    }
    optimizer.clip_grad_norm(5);
    optimizer.step();
    rank.synchronize();

    plain.zero_grad();
    for (int other = 0; other < rank.world.size(); ++other) {
      (reference.loss(batch_of(other)) * 2 / rank.world.size()).backward();
    }
    torch::nn::utils::clip_grad_norm_(reference.parameters(), 5);
    plain.step();
  }
  const std::vector<at::Tensor> weights = gathered(*model, [&] {
    return c10::fmap(model->parameters(), [](const at::Tensor& p) { return p.detach().cpu(); });
  });
  for (std::size_t index = 0; index < weights.size(); ++index) {
    if (const at::Tensor expected = reference.parameters()[index];
        !weights[index].allclose(expected, 1e-3, 1e-4)) {
      return ::testing::AssertionFailure()
             << "Layer " << index << " is off by " << (weights[index] - expected).abs().max();
    }
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult train_with_momentum(
    const Rank& rank, int level, Stalled stalled, const std::function<void()>& arm = [] {}) {
  return train<torch::optim::SGD>(rank, level, stalled, torch::optim::SGDOptions(0.1).momentum(0.5),
                                  arm);
}

void expect_right_at(int level, const Rank& rank) {
  for (const Stalled stalled :
       {Stalled::Construction, Stalled::Forward, Stalled::Reduction, Stalled::Prefetch}) {
    if (stalled != Stalled::Prefetch || level == 3) {
      EXPECT_TRUE(train_with_momentum(rank, level, stalled)) << static_cast<int>(stalled);
    }
  }
  EXPECT_TRUE(train<torch::optim::AdamW>(rank, level, Stalled::Backward,
                                         torch::optim::AdamWOptions(0.01).eps(1e-3)));
}

TEST_P(OnEveryRoute, ShardedStateIsRightOnThreeStreams) {
  run([](const Rank& rank) { expect_right_at(1, rank); });
}

TEST_P(OnEveryRoute, ShardedGradientsAreRightOnThreeStreams) {
  run([](const Rank& rank) { expect_right_at(2, rank); });
}

TEST_P(OnEveryRoute, ShardedParametersAreRightOnThreeStreams) {
  run([](const Rank& rank) { expect_right_at(3, rank); });
}

void expect_wrong_without(Safeguard safeguard, const Rank& rank, int level, Stalled stalled) {
  EXPECT_FALSE(train_with_momentum(rank, level, stalled, [=] { omit_for_test(safeguard); }));
}

TEST_P(BetweenDevices, ShardedGradientsFailIfCommunicationDoesNotWait) {
  run([](const Rank& rank) {
    expect_wrong_without(Safeguard::Input, rank, 2, Stalled::Construction);
  });
}

TEST_P(BetweenDevices, ShardedGradientsFailIfTheirOwnerDoesNotWait) {
  run([](const Rank& rank) {
    expect_wrong_without(Safeguard::Result, rank, 2, Stalled::Reduction);
  });
}

TEST_P(BetweenDevices, ShardedParametersFailIfTheirUserDoesNotWait) {
  run([](const Rank& rank) {
    expect_wrong_without(Safeguard::Result, rank, 3, Stalled::Prefetch);
  });
}

}  // namespace
}  // namespace isograd::testing

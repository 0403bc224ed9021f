// Each scenario holds a stream back. It must give the right result, and must not when its twin
// leaves out the safeguard that it is about.

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include "comm/communicator.h"
#include "comm/device_link.h"
#include "device/trial.h"

namespace isograd::testing {
namespace {

using ::testing::AssertionResult;
using Scenario = std::function<AssertionResult(const Rank&, const std::function<void()>& arm)>;

/// Steps to run before a scenario. They build the buckets and fill the allocator's pools, both of
/// which may wait for the device.
constexpr int kCalmSteps = 3;

/// Orders two streams as user code would. No twin omits this wait.
void after(c10::Stream stream, c10::Stream earlier) {
  record_event(earlier)->block(stream);
}

enum class Held : std::uint8_t { Accumulators, Communication };

Scenario three_streams(Held held, bool views) {
  return [=](const Rank& rank, const std::function<void()>& arm) {
    const c10::Stream construction = rank.new_stream();
    const c10::Stream forward = rank.new_stream();
    const c10::Stream backward = rank.new_stream();
    Trial trial(rank, {"a", "b", "c"});
    c10::StreamGuard guard(construction);
    trial.wrap({.bucket_bytes = 64, .gradient_as_bucket_view = views, .overlap = true});
    for (int step = 0; step <= kCalmSteps; ++step) {
      guard.reset_stream(forward);
      const at::Tensor loss = loss_of(trial.model->layers({"a", "b", "c"}, trial.begin_step()));
      if (step == kCalmSteps) {
        arm();
        rig::hold(held == Held::Accumulators ? construction : trial.communication_stream());
      }
      after(backward, forward);
      guard.reset_stream(backward);
      loss.backward();
      trial.read_gradients();
    }
    return trial.matches([](const Matrices& net, const at::Tensor& batch, int) {
      loss_of(net.layers({"a", "b", "c"}, batch)).backward();
    });
  };
}

/// A stem, and two branches whose gradients are accumulated on their own streams into one bucket.
class Branches {
 public:
  explicit Branches(const Rank& rank)
      : trial(rank, {"stem", "left", "right"}), left(rank.new_stream()), right(rank.new_stream()) {
    // An accumulator keeps the stream that it was made on for as long as some graph holds it.
    std::vector<at::Tensor> graphs;
    for (const auto& [name, stream] : {std::pair("left", left), std::pair("right", right)}) {
      const c10::StreamGuard guard(stream);
      graphs.push_back((*trial.model)[name].view({-1}));
    }
    trial.wrap({.bucket_bytes = 128, .overlap = true});
  }

  [[nodiscard]] at::Tensor loss(const at::Tensor& batch) {
    const c10::Stream main = current_stream(trial.rank.device);
    const at::Tensor hidden = trial.model->layers({"stem"}, batch);
    const auto branch = [&](const char* name, c10::Stream stream) {
      after(stream, main);
      const c10::StreamGuard guard(stream);
      at::Tensor output = trial.model->layers({name}, hidden);
      after(main, stream);
      return output;
    };
    kept_.push_back(hidden);
    kept_.push_back(branch("left", left));
    kept_.push_back(branch("right", right));
    return loss_of(kept_.back() + kept_[kept_.size() - 2]);
  }

  static void reference(const Matrices& net, const at::Tensor& batch, int /*rank*/) {
    const at::Tensor hidden = net.layers({"stem"}, batch);
    loss_of(net.layers({"left"}, hidden) + net.layers({"right"}, hidden)).backward();
  }

  Trial trial;
  /// Backward reaches the left branch last, so its stream packs the bucket.
  const c10::Stream left;
  const c10::Stream right;

 private:
  /// Tensors that cross streams, which the user must keep alive.
  std::vector<at::Tensor> kept_;
};

Scenario two_branches(c10::Stream const Branches::* held) {
  return [=](const Rank& rank, const std::function<void()>& arm) {
    Branches net(rank);
    for (int step = 0; step <= kCalmSteps; ++step) {
      const at::Tensor loss = net.loss(net.trial.begin_step());
      if (step == kCalmSteps) {
        arm();
        rig::hold(net.*held);
      }
      loss.backward();
      rank.scribble(net.right);
      net.trial.read_gradients();
    }
    return net.trial.matches(Branches::reference);
  };
}

AssertionResult accumulation(const Rank& rank, const std::function<void()>& arm) {
  Branches net(rank);
  for (int step = 0; step <= kCalmSteps; ++step) {
    const at::Tensor batch = net.trial.begin_step();
    net.trial.reducer->set_sync(false);
    net.loss(batch).backward();
    net.trial.reducer->set_sync(true);
    const at::Tensor loss = net.loss(batch * 2);
    if (step == kCalmSteps) {
      arm();
      rig::hold(net.right);
    }
    loss.backward();
    net.trial.read_gradients();
  }
  return net.trial.matches([](const Matrices& model, const at::Tensor& batch, int other) {
    Branches::reference(model, batch, other);
    Branches::reference(model, batch * 2, other);
  });
}

AssertionResult input_freed_in_flight(const Rank& rank, const std::function<void()>& arm) {
  const auto options = at::device(rank.device);
  const at::Tensor all = at::empty({rank.world.size(), 16}, options);
  for (int step = 0; step <= kCalmSteps; ++step) {
    if (step == kCalmSteps) {
      arm();
      rig::hold(Internals::comm(rank.world)->device_link()->stream().value());
    }
    const Work work = rank.world.all_gather_async(all, at::full({16}, 1.0 * step, options));
    rank.scribble(current_stream(rank.device));
    work.wait();
  }
  return all.cpu().eq(kCalmSteps).all().item<bool>() ? ::testing::AssertionSuccess()
                                                     : ::testing::AssertionFailure() << all.cpu();
}

void expect_right(const Scenario& scenario, const Rank& rank) {
  EXPECT_TRUE(scenario(rank, [] {}));
}

void expect_wrong_without(Safeguard safeguard, const Scenario& scenario, const Rank& rank) {
  EXPECT_FALSE(scenario(rank, [=] { omit_for_test(safeguard); }));
  rank.synchronize();
}

TEST_P(OnEveryRoute, ConstructionForwardAndBackwardMayUseThreeStreams) {
  run([](const Rank& rank) {
    for (const bool views : {true, false}) {
      expect_right(three_streams(Held::Accumulators, views), rank);
      expect_right(three_streams(Held::Communication, views), rank);
    }
  });
}

TEST_P(BetweenDevices, ThreeStreamsFailIfCommunicationDoesNotWait) {
  run([](const Rank& rank) {
    expect_wrong_without(Safeguard::Input, three_streams(Held::Accumulators, true), rank);
  });
}

TEST_P(BetweenDevices, ThreeStreamsFailIfTheCallerDoesNotWait) {
  run([](const Rank& rank) {
    expect_wrong_without(Safeguard::Result, three_streams(Held::Communication, true), rank);
  });
}

TEST_P(OnEveryRoute, TwoBranchesOnTwoStreamsMayFeedOneBucket) {
  run([](const Rank& rank) { expect_right(two_branches(&Branches::right), rank); });
}

TEST_P(OnTheDevice, TwoBranchesFailIfPackingDoesNotWait) {
  run([](const Rank& rank) {
    expect_wrong_without(Safeguard::Gradients, two_branches(&Branches::right), rank);
  });
}

TEST_P(OnEveryRoute, AGradientMayBeFreedInFlight) {
  run([](const Rank& rank) { expect_right(two_branches(&Branches::left), rank); });
}

TEST_P(OnTheDevice, AFreedGradientFailsIfItsUseIsNotRecorded) {
  run([](const Rank& rank) {
    expect_wrong_without(Safeguard::Memory, two_branches(&Branches::left), rank);
  });
}

TEST_P(OnEveryRoute, GradientsAccumulateUnderNoSync) {
  run([](const Rank& rank) { expect_right(accumulation, rank); });
}

TEST_P(BetweenDevices, AccumulationFailsIfTheBucketDoesNotWait) {
  run([](const Rank& rank) { expect_wrong_without(Safeguard::Gradients, accumulation, rank); });
}

TEST_P(OnEveryRoute, AGradientThatACallUsesOutlastsTheNextStep) {
  run([](const Rank& rank) {
    const auto work = [](const Matrices& net, const at::Tensor& batch, int) {
      loss_of(net.layers({"a"}, batch)).backward();
    };
    Trial trial(rank, {"a"});
    trial.wrap({});
    trial.expect_step(work);
    trial.expect_step(work);
    const at::Tensor expected = (*trial.model)["a"].grad().cpu();
    const at::Tensor all = at::empty({rank.world.size(), 4, 4}, at::device(rank.device));
    const at::Tensor batch = at::ones({3, 4}).to(rank.device);
    rank.world.all_reduce(all.zero_());
    rig::hold(Internals::comm(rank.world)->device_link()->stream().value());
    const Work gathering = rank.world.all_gather_async(all, (*trial.model)["a"].grad());
    trial.model->zero_grad();
    work(*trial.model, batch, 0);
    gathering.wait();
    EXPECT_TRUE(all.cpu()[0].equal(expected));
  });
}

TEST_P(OnEveryRoute, AnInputMayBeFreedInFlight) {
  run([](const Rank& rank) { expect_right(input_freed_in_flight, rank); });
}

TEST_P(OnTheDevice, AFreedInputFailsIfItsUseIsNotRecorded) {
  run([](const Rank& rank) {
    expect_wrong_without(Safeguard::Memory, input_freed_in_flight, rank);
  });
}

}  // namespace
}  // namespace isograd::testing

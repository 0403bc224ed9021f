// The reducer's rarer paths, with autograd on a device's thread.

#include <ATen/ATen.h>
#include <isograd/sync_batch_norm.h>
#include <torch/nn/modules/batchnorm.h>

#include "compat/autograd_threads.h"
#include "device/trial.h"
#include "support/checkpoint.h"

namespace isograd::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using Names = std::vector<std::string>;

Trial::Work through(const Names& names) {
  return [=](const Matrices& net, const at::Tensor& batch, int) {
    loss_of(net.layers(names, batch)).backward();
  };
}

/// Runs `body` on a model of the matrices `names` in each way of using buckets.
void in_each_mode(const Rank& rank, const Names& names, const std::function<void(Trial&)>& body) {
  for (const DataParallelOptions& options :
       {DataParallelOptions{.overlap = false},
        {.bucket_bytes = 64, .overlap = true},
        {.bucket_bytes = 128, .gradient_as_bucket_view = false, .overlap = true}}) {
    SCOPED_TRACE(options.bucket_bytes);
    Trial trial(rank, names);
    trial.wrap(options);
    body(trial);
  }
}

TEST_P(OnEveryRoute, ParametersMayBeUnusedOrReachedTwice) {
  run([](const Rank& rank) {
    in_each_mode(rank, {"a", "b", "c", "d", "never"}, [](Trial& trial) {
      trial.expect_step(through({"a", "b", "c", "d"}));
      trial.expect_step(through({"a", "b", "c", "d"}));
      trial.expect_step([](const Matrices& net, const at::Tensor& batch, int) {
        const auto region = [&](const at::Tensor& input) { return net.layers({"d", "a"}, input); };
        loss_of(net.layers({"b", "c", "d"}, reentrant_checkpoint(region, batch))).backward();
      });
      trial.expect_step([](const Matrices& net, const at::Tensor& batch, int other) {
        loss_of(net.layers({"a", other == 0 ? "b" : "c"}, batch)).backward();
      });
    });
  });
}

TEST_P(OnEveryRoute, ParametersMayBeOnTheCpuToo) {
  run([](const Rank& rank) {
    const Names names{"cpu1", "a", "cpu2", "b"};
    in_each_mode(rank, names, [&](Trial& trial) {
      for (int step = 0; step < 3; ++step) {
        trial.expect_step(through(names));
      }
    });
  });
}

TEST_P(OnEveryRoute, CountedSamplesSetTheDivisor) {
  run([](const Rank& rank) {
    in_each_mode(rank, {"a", "b", "c"}, [](Trial& trial) {
      const int size = trial.rank.world.size();
      for (int step = 0; step < 3; ++step) {
        trial.reducer->count_samples(trial.rank.world.rank() + 5);
        trial.expect_step(through({"a", "b", "c"}), size * (size + 9) / 2.0);
      }
    });
  });
}

TEST_P(OnEveryRoute, BuffersFollowRankZero) {
  run([](const Rank& rank) {
    Trial trial(rank, {"a"});
    const auto buffer = [&](const char* name, at::ScalarType dtype) {
      return trial.model->register_buffer(name, at::zeros({3, 2}, dtype).to(rank.device).t());
    };
    const std::vector buffers{buffer("x", at::kFloat), buffer("y", at::kLong),
                              buffer("z", at::kFloat)};
    trial.wrap({});
    for (const at::Tensor& each : buffers) {
      each.copy_(at::arange(6).view({2, 3}) + rank.world.rank());
    }
    trial.expect_step(through({"a"}));
    for (const at::Tensor& each : buffers) {
      EXPECT_TRUE(each.cpu().to(at::kLong).equal(at::arange(6).view({2, 3})));
    }
  });
}

TEST_P(OnTheDevice, ASteadyStepDoesNotWaitForTheDevice) {
  run([](const Rank& rank) {
    in_each_mode(rank, {"a", "b", "c"}, [&](Trial& trial) {
      trial.model->register_buffer("buffer", at::zeros({2}).to(rank.device));
      const c10::Stream stream = current_stream(rank.device);
      for (int step = 0; step < 4; ++step) {
        const at::Tensor batch = trial.begin_step();
        EventPtr held;
        if (step == 3) {
          rank.world.barrier();
          for (int count = 0; count < 3; ++count) {
            rig::hold(stream);
          }
          held = record_event(stream);
        }
        for (const bool sync : {false, true}) {
          trial.reducer->set_sync(sync);
          trial.reducer->count_samples(3);
          through({"a", "b", "c"})(*trial.model, batch, 0);
        }
        EXPECT_FALSE(held && held->query());
      }
      rank.synchronize();
    });
  });
}

TEST_P(BetweenRanks, ABackwardThatThrowsOnTheDeviceCanBeTriedAgain) {
  run([](const Rank& rank) {
    in_each_mode(rank, {"a", "b", "c"}, [&](Trial& trial) {
      for (int round = 0; round < 3; ++round) {
        const at::Tensor batch = trial.begin_step();
        const at::Tensor hidden = trial.model->layers({"a"}, batch);
        const at::Tensor loss = loss_of(trial.model->layers({"b", "c"}, hidden));
        if (rank.world.rank() == 1) {
          hidden.register_hook([](const at::Tensor&) {
            EXPECT_TRUE(on_autograd_worker());
            throw std::logic_error("planted");
          });
          error_of<std::logic_error>([&] { loss.backward(); });
        } else {
          EXPECT_THAT(error_of<StepAbortedError>([&] { loss.backward(); }), HasSubstr("rank 1"));
        }
        // With no zero_grad.
        through({"a", "b", "c"})(*trial.model, batch, 0);
        trial.read_gradients();
        EXPECT_TRUE(trial.matches(through({"a", "b", "c"})));
      }
    });
  });
}

TEST_P(BetweenRanks, AnExtraBatchOnTheDeviceIsAMismatch) {
  run([](const Rank& rank) {
    Trial trial(rank, {"a", "b", "c"});
    trial.wrap({.bucket_bytes = 64});
    trial.expect_step(through({"a", "b", "c"}));
    trial.expect_step(through({"a", "b", "c"}));
    const std::string message = error_of<MismatchError>([&] {
      if (rank.world.rank() == 1) {
        trial.expect_step(through({"a", "b", "c"}));
      }
      rank.world.barrier();
    });
    EXPECT_THAT(message, AllOf(HasSubstr(" is in barrier"), HasSubstr("backward()")));
    rank.synchronize();
  });
}

TEST_P(OnEveryRoute, SyncBatchNormSeesAllRanksSamples) {
  run([](const Rank& rank) {
    at::manual_seed(0);
    const at::Tensor all = at::randn({rank.world.size(), 5, 3}).requires_grad_();
    const at::Tensor weights = at::randn_like(all);
    const auto options = torch::nn::BatchNormOptions(3).momentum(std::nullopt);
    torch::nn::BatchNorm1d reference(options);
    (reference(all.flatten(0, 1)) * weights.flatten(0, 1)).sum().backward();

    SyncBatchNorm norm(options, rank.world);
    norm->to(rank.device);
    const int own = rank.world.rank();
    const at::Tensor input = all[own].detach().to(rank.device).requires_grad_();
    (norm(input) * weights[own].to(rank.device)).sum().backward();
    EXPECT_TRUE(input.grad().cpu().allclose(all.grad()[own], 1e-4, 1e-5));
    EXPECT_TRUE(norm->running_var.cpu().allclose(reference->running_var, 1e-4, 1e-5));
  });
}

}  // namespace
}  // namespace isograd::testing

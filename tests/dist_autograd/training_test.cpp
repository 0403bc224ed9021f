#include <isograd/isograd.h>
#include <malloc.h>
#include <torch/torch.h>

#include "rpc/workers.h"

namespace isograd::testing {
namespace {

using dist_autograd::Context;
using rpc::rpc_sync;
using ::testing::HasSubstr;
using Parameters = std::vector<rpc::RRef<at::Tensor>>;

/// The same in every process.
struct Layers : torch::nn::Module {
  Layers() {
    torch::manual_seed(0);
    table = register_module("table", torch::nn::Embedding(10, 4));
    dense = register_module("dense", torch::nn::Linear(4, 2));
    spare = register_module("spare", torch::nn::Linear(4, 2));
    to(at::kDouble);
  }

  torch::nn::Embedding table{nullptr};
  torch::nn::Linear dense{nullptr};
  torch::nn::Linear spare{nullptr};
};

Layers& served() {
  static Layers layers;
  return layers;
}

void prepare_server() {
  served();
  rpc::register_function("look_up", [](const at::Tensor& rows) { return served().table(rows); });
  rpc::register_function(
      "decode", [](const rpc::RRef<at::Tensor>& x) { return served().dense(x.to_here()); });
  rpc::register_function("parameter", [](const std::string& name) {
    return rpc::RRef(served().named_parameters()[name]);
  });
  rpc::register_function("heap", [] { return ::mallinfo2().uordblks; });
}

at::Tensor rows_of(int step, int trainer = 0) {
  return (at::arange(3 + trainer) * (step + 1) + trainer) % 10;
}

/// The table on worker 1 and the decoder on worker 2.
struct RemoteModel {
  RemoteModel() {
    for (const char* name : {"table.weight", "dense.weight", "dense.bias", "spare.weight"}) {
      parameters.push_back(
          rpc_sync<Parameters::value_type>(name[0] == 't' ? 1 : 2, "parameter", name));
    }
  }
  static void train(int step, const DistributedOptimizer& optimizer) {
    const Context context;
    const auto hidden = rpc::remote<at::Tensor>(1, "look_up", rows_of(step));
    dist_autograd::backward(context.id(), {rpc_sync<at::Tensor>(2, "decode", hidden).sin().sum()});
    optimizer.step(context.id());
  }

  Parameters parameters;
};

TEST(DistributedOptimizer, EqualsOneProcess) {
  run_caller({{3}, {}, prepare_server}, [] {
    const auto options = torch::optim::AdamWOptions(0.3).betas({0.5, 0.7}).weight_decay(0.2);
    const RemoteModel model;
    const DistributedOptimizer optimizer(model.parameters, options);
    Layers reference;
    torch::optim::AdamW alone(reference.parameters(), options);
    for (int step = 0; step < 5; ++step) {
      RemoteModel::train(step, optimizer);
      alone.zero_grad();
      reference.dense(reference.table(rows_of(step))).sin().sum().backward();
      alone.step();
    }
    for (std::size_t index = 0; index < model.parameters.size(); ++index) {
      EXPECT_TRUE(model.parameters[index].to_here().equal(reference.parameters()[index])) << index;
    }
    EXPECT_THAT(error_of<UsageError>([&] { optimizer.step(5); }), HasSubstr("no autograd context"));
    error_of<UsageError>(
        [&] { DistributedOptimizer(model.parameters, torch::optim::LBFGSOptions()); });
    EXPECT_THAT(error_of<rpc::RemoteError>(
                    [&] { DistributedOptimizer(model.parameters, torch::optim::SGDOptions(-1)); }),
                HasSubstr("Invalid learning rate"));
  });
}

TEST(DistributedOptimizer, LeavesNothingAfterTenThousandSteps) {
  run_caller({{3}, {}, prepare_server}, [] {
    {
      const DistributedOptimizer optimizer(RemoteModel().parameters,
                                           torch::optim::SGDOptions(1e-3));
      std::vector<std::int64_t> heaps;
      for (int step = 0; step < 10'000; ++step) {
        RemoteModel::train(step, optimizer);
        for (int worker = 0; worker < 3 && (step == 1'999 || step == 9'999); ++worker) {
          heaps.push_back(rpc_sync<std::int64_t>(worker, "heap"));
        }
      }
      // The smallest leak, of 32 bytes a step, would come to 256,000.
      for (int worker = 0; worker < 3; ++worker) {
        EXPECT_LT(heaps[3 + worker] - heaps[worker], 200'000) << worker;
      }
    }
    EXPECT_TRUE(become_empty({0, 1, 2}));
  });
}

/// Ranks 0 to 2 train the dense layers together, on rows of the table of rank 3.
void with_trainers(const std::function<void(const Group&, Layers&, DataParallel&)>& body) {
  run_workers({{4}, {}, prepare_server}, [&](const Group& world) {
    const Group trainers = world.split(world.rank() / 3, world.rank());
    if (world.rank() < 3) {
      const auto layers = std::make_shared<Layers>();
      DataParallel parallel(layers, trainers);
      body(trainers, *layers, parallel);
    }
  });
}

/// Trainer 1 alone uses the spare layer, and in odd steps trainer 2 uses none.
at::Tensor loss_of(Layers& layers, const at::Tensor& hidden, int step, int trainer) {
  if (trainer == 2 && step % 2 == 1) {
    return hidden.sum();
  }
  return (trainer == 1 ? layers.spare : layers.dense)(hidden).sin().sum();
}

void expect_mean(const Layers& layers, std::int64_t context, const std::vector<int>& steps) {
  Layers reference;
  for (const int step : steps) {
    for (int trainer = 0; trainer < 3; ++trainer) {
      (loss_of(reference, reference.table(rows_of(step, trainer)), step, trainer) / 3).backward();
    }
  }
  const auto gradients = dist_autograd::get_gradients(context);
  EXPECT_EQ(gradients.size(), 4U);
  for (std::size_t index = 1; index < 5; ++index) {
    const at::Tensor parameter = layers.parameters()[index];
    EXPECT_TRUE(gradients.at(parameter).allclose(reference.parameters()[index].grad(), 1e-12));
    EXPECT_FALSE(parameter.grad().defined());
  }
}

at::Tensor remote_loss(Layers& layers, DataParallel& parallel, int step, int trainer) {
  const auto hidden = rpc_sync<at::Tensor>(3, "look_up", rows_of(step, trainer));
  return parallel.track(loss_of(layers, hidden, step, trainer));
}

TEST(DataParallelInAContext, AveragesIntoEachContextApart) {
  with_trainers([](const Group& trainers, Layers& layers, DataParallel& parallel) {
    const auto run = [&](const Context& context, int step) {
      dist_autograd::backward(context.id(), {remote_loss(layers, parallel, step, trainers.rank())});
    };
    const Context first;
    run(first, 0);
    {
      const Context second;
      run(second, 1);
      {
        const auto no_sync = parallel.no_sync();
        run(second, 2);
      }
      run(second, 3);
      expect_mean(layers, second.id(), {1, 2, 3});
    }
    expect_mean(layers, first.id(), {0});
  });
}

TEST(DataParallelInAContext, AbortsTheStepOnAllTrainersIfOneThrows) {
  with_trainers([](const Group& trainers, Layers& layers, DataParallel& parallel) {
    for (const bool throws : {false, true, false}) {
      const Context context;
      const at::Tensor loss = remote_loss(layers, parallel, 0, trainers.rank());
      const auto run = [&] { dist_autograd::backward(context.id(), {loss}); };
      if (!throws) {
        run();
        expect_mean(layers, context.id(), {0});
      } else if (trainers.rank() == 1) {
        loss.register_hook([](const at::Tensor&) { throw std::logic_error("planted"); });
        error_of<std::logic_error>(run);
      } else {
        EXPECT_THAT(error_of<StepAbortedError>(run), HasSubstr("rank 1"));
      }
    }
  });
}

}  // namespace
}  // namespace isograd::testing

#include <ATen/ATen.h>
#include <torch/csrc/autograd/autograd.h>

#include <csignal>
#include <random>
#include <thread>

#include "rpc/workers.h"

namespace isograd::testing {
namespace {

using dist_autograd::backward;
using dist_autograd::Context;
using dist_autograd::get_gradients;
using rpc::rpc_async;
using rpc::rpc_sync;
using ::testing::AllOf;
using ::testing::HasSubstr;
using Tensors = std::vector<at::Tensor>;

constexpr int kWorkers = 4;

at::Tensor leaf(double first) {
  return (at::arange(3, at::kDouble) / 7 + first).requires_grad_();
}

/// Every process has all workers' weights, but a distributed run uses each only on its worker.
const Tensors& weights() {
  static const Tensors all{leaf(0.1), leaf(0.5), leaf(-0.9), leaf(1.3)};
  return all;
}

enum class Where : std::uint8_t { Remote, Here };

/// A random program of `worker`'s, whose calls run further ones. Many results play no part.
Tensors program(Where where, int worker, unsigned seed, int depth, Tensors values) {
  std::mt19937 random(seed);
  const auto any = [&] { return values[random() % values.size()]; };
  std::vector<rpc::Future<Tensors>> pending;
  for (int step = 0; step < 6; ++step) {
    const unsigned action = random() % 5;
    const Tensors inputs{any(), any()};
    const auto callee = static_cast<int>(random() % kWorkers);
    const unsigned next = random();
    if (action < 2 && depth > 0) {
      if (where == Where::Remote) {
        pending.push_back(rpc_async<Tensors>(callee, "program", callee, next, depth - 1, inputs));
      } else {
        pending.emplace_back().set_result(program(where, callee, next, depth - 1, inputs));
      }
    } else if (action == 2 && !pending.empty()) {
      std::ranges::copy(pending[next % pending.size()].wait(), std::back_inserter(values));
    } else {
      values.push_back((inputs[0] * weights()[worker] + inputs[1]).sin());
    }
  }
  if (!pending.empty()) {
    values.push_back(pending.back().wait().front() * values.back());
  }
  return {values.back(), any()};
}

at::Tensor gradient_in(std::int64_t context, const at::Tensor& tensor) {
  const auto gradients = get_gradients(context);
  return gradients.contains(tensor) ? gradients.at(tensor) : at::Tensor();
}

void prepare() {
  rpc::register_function("program", [](int worker, unsigned seed, int depth, Tensors values) {
    return program(Where::Remote, worker, seed, depth, std::move(values));
  });
  rpc::register_function("gradient", [](std::int64_t context) {
    return gradient_in(context, weights()[rpc::get_worker_info().id]);
  });
  rpc::register_function("weigh", [](const at::Tensor& x, bool throws) {
    const at::Tensor y = x * weights()[rpc::get_worker_info().id];
    if (throws) {
      y.register_hook([](const at::Tensor&) { throw std::logic_error("planted"); });
    }
    return y;
  });
  rpc::register_function("deadly", [](const at::Tensor& x) {
    const at::Tensor y = x * 2;
    y.register_hook([](const at::Tensor&) { static_cast<void>(std::raise(SIGKILL)); });
    return y;
  });
  rpc::register_function("slow_add", [](const at::Tensor& x) {
    std::this_thread::sleep_for(100ms);
    return rpc_sync<at::Tensor>(2, "add", x, x);
  });
  rpc::register_function("use", [](const rpc::RRef<at::Tensor>& x) { return x.to_here().exp(); });
}

::testing::AssertionResult same(const at::Tensor& actual, const at::Tensor& expected) {
  if (actual.defined() == expected.defined() &&
      (!actual.defined() || actual.allclose(expected, 1e-12, 1e-12))) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << actual << "\nshould be\n" << expected;
}

void check_program(int rank, unsigned seed) {
  const at::Tensor x = leaf(seed % 5);
  const auto loss = [&](Where where) { return program(where, rank, seed, 3, {x}).front().sum(); };
  Tensors leaves = weights();
  leaves.push_back(x);
  const Tensors expected =
      torch::autograd::grad({loss(Where::Here)}, leaves, {}, {}, false, /*allow_unused=*/true);

  const Context context;
  backward(context.id(), {loss(Where::Remote)});
  for (int worker = 0; worker < kWorkers; ++worker) {
    EXPECT_TRUE(same(rpc_sync<at::Tensor>(worker, "gradient", context.id()), expected[worker]))
        << "seed " << seed << ", worker " << worker;
  }
  EXPECT_TRUE(same(gradient_in(context.id(), x), expected.back())) << "seed " << seed;
  EXPECT_FALSE(x.grad().defined() || weights()[rank].grad().defined());
}

TEST(DistributedBackward, EqualsOneProcessOnRandomGraphsInConcurrentContexts) {
  run_workers({{kWorkers}, {.num_worker_threads = 2}, prepare}, [](const Group& world) {
    {
      std::vector<std::jthread> threads;
      threads.reserve(2);
      for (unsigned thread = 0; thread < 2; ++thread) {
        threads.emplace_back([&, thread] {
          for (unsigned round = 0; round < 40; ++round) {
            EXPECT_NO_THROW(check_program(world.rank(), (round * 8) + (world.rank() * 2) + thread));
          }
        });
      }
    }
    world.barrier();
    EXPECT_TRUE(become_empty({0, 1, 2, 3}));
  });
}

TEST(DistributedBackward, IgnoresCallsUnderNoGradAndResultsThatAreNotUsed) {
  run_caller({{3}, {}, prepare}, [] {
    const Context context;
    const at::Tensor x = leaf(1);
    const auto used = rpc_sync<at::Tensor>(1, "weigh", x, false);
    rpc_sync<at::Tensor>(2, "weigh", x, false);
    rpc_async<at::Tensor>(1, "weigh", used, true);
    at::Tensor constant;
    {
      const at::NoGradGuard no_grad;
      constant = rpc_sync<at::Tensor>(2, "weigh", x, false);
    }
    backward(context.id(), {(used * constant).sum()});
    EXPECT_TRUE(same(gradient_in(context.id(), x), weights()[1] * constant));
    EXPECT_TRUE(same(rpc_sync<at::Tensor>(1, "gradient", context.id()), x * constant));
    EXPECT_FALSE(rpc_sync<at::Tensor>(2, "gradient", context.id()).defined());
  });
}

TEST(DistributedBackward, FollowsReferencesAndAccumulates) {
  run_caller({{3}, {}, prepare}, [] {
    const Context context;
    const at::Tensor x = leaf(1);
    const at::Tensor y = leaf(2);
    const auto weighed = rpc::remote<at::Tensor>(1, "weigh", x, false);
    const at::Tensor loss = rpc_sync<at::Tensor>(2, "use", weighed).sum();
    backward(context.id(), {loss}, {.retain_graph = true});
    backward(context.id(), {loss, rpc_sync<at::Tensor>(1, "add", x, y).sum()});
    EXPECT_TRUE(
        same(gradient_in(context.id(), x), 2 * weights()[1] * (x * weights()[1]).exp() + 1));
    EXPECT_TRUE(gradient_in(context.id(), y).is_contiguous());
    EXPECT_TRUE(same(gradient_in(context.id(), y), at::ones_like(y)));
    EXPECT_THAT(error_of<rpc::RemoteError>([&] { backward(context.id(), {loss}); }),
                HasSubstr("second time"));
  });
}

TEST(DistributedBackward, ReportsAnErrorFromAnyWorkerAndCanBeTriedAgain) {
  run_caller({{3}, {}, prepare}, [] {
    const Context context;
    const at::Tensor x = leaf(1);
    const auto loss = [&](int thrower) {
      at::Tensor y = x;
      for (const int worker : {2, 0, 1}) {
        y = rpc_sync<at::Tensor>(worker, "weigh", y, worker == thrower);
      }
      return y.sum();
    };
    for (const int thrower : {1, 2}) {
      EXPECT_THAT(error_of<rpc::RemoteError>([&] { backward(context.id(), {loss(thrower)}); }),
                  AllOf(HasSubstr(name_of(thrower)), HasSubstr("planted")));
    }
    EXPECT_EQ(error_of<std::logic_error>([&] { backward(context.id(), {loss(0)}); }), "planted");
    backward(context.id(), {loss(-1)});
    EXPECT_TRUE(same(gradient_in(context.id(), x), weights()[0] * weights()[1] * weights()[2]));
  });
}

TEST(DistributedBackward, NamesAWorkerThatDiesAndFreesTheOthers) {
  run_caller({{.size = 3, .killed = {2}}, {.rpc_timeout = rpc::kNoTimeout}, prepare}, [] {
    {
      const Context context;
      const auto y = rpc_sync<at::Tensor>(1, "weigh", leaf(1), false);
      const at::Tensor loss = rpc_sync<at::Tensor>(2, "deadly", y).sum();
      EXPECT_THAT(error_of<PeerError>([&] { backward(context.id(), {loss}); }),
                  HasSubstr("\"w2\""));
    }
    EXPECT_TRUE(become_empty({0, 1}));
  });
}

TEST(DistributedBackward, EndsOnTheOthersIfItsLeaderDies) {
  run_workers({{.size = 2, .killed = {0}}, {.rpc_timeout = rpc::kNoTimeout}, prepare},
              [](const Group& world) {
                if (world.rank() == 1) {
                  error_of<PeerError>([] { rpc_sync(0, "sleep", 600'000); });
                  EXPECT_TRUE(become_empty({1}));
                  return;
                }
                const Context context;
                const auto y = rpc_sync<at::Tensor>(1, "weigh", leaf(1), false);
                backward(context.id(), {rpc_sync<at::Tensor>(0, "deadly", y).sum()});
              });
}

TEST(DistributedBackward, RefusesToLoseAGradient) {
  run_caller({{2}, {}, prepare}, [] {
    const at::Tensor x = leaf(1);
    std::optional<Context> context(std::in_place);
    const std::int64_t old = context->id();
    const at::Tensor loss = rpc_sync<at::Tensor>(1, "weigh", x, false).sum();
    const auto refusal = [&](std::int64_t id, const Tensors& roots) {
      return error_of<UsageError>([&] { backward(id, roots); });
    };
    EXPECT_THAT(error_of<UsageError>([&] { loss.backward({}, true); }),
                HasSubstr("Use dist_autograd's backward"));
    context.emplace();
    EXPECT_THAT(refusal(context->id(), {loss}), HasSubstr("in another context"));
    EXPECT_THAT(refusal(old, {loss}), HasSubstr("no autograd context"));
    EXPECT_THAT(refusal(context->id(), {x}), HasSubstr("real scalar"));
    EXPECT_THAT(refusal(context->id(), {}), HasSubstr("no roots"));
  });
}

TEST(Context, LeftWhileACallRunsLeavesNothing) {
  run_caller({{3}, {.num_worker_threads = 1}, prepare}, [] {
    const at::Tensor x = leaf(1);
    std::vector<rpc::Future<at::Tensor>> sums;
    {
      const Context context;
      // The second and the third are still queued when the release overtakes them.
      for (int call = 0; call < 3; ++call) {
        sums.push_back(rpc_async<at::Tensor>(1, "slow_add", x));
      }
    }
    for (const auto& sum : sums) {
      EXPECT_TRUE(sum.wait().equal(2 * x));
    }
    EXPECT_TRUE(become_empty({0, 1, 2}));
  });
}

}  // namespace
}  // namespace isograd::testing

#include "rpc/start.h"

#include <ATen/ATen.h>
#include <isograd/init.h>
#include <torch/csrc/autograd/engine.h>

#include <cstdlib>
#include <filesystem>
#include <mutex>
#include <random>
#include <thread>

#include "rpc/workers.h"

namespace isograd::testing {
namespace {

using ::testing::HasSubstr;

constexpr int kPhases = 5;

/// Checks a backward pass through both other workers, right after start-up.
void expect_right_gradients(int rank) {
  const dist_autograd::Context context;
  const at::Tensor x = at::arange(3.0).requires_grad_();
  const auto y = rpc::rpc_sync<at::Tensor>((rank + 1) % 3, "square_on", (rank + 2) % 3, x);
  dist_autograd::backward(context.id(), {y.sum()});
  EXPECT_TRUE(dist_autograd::get_gradients(context.id()).at(x).equal(6 * x));
}

void register_chain() {
  register_basics();
  rpc::register_function("square_on", [](int next, const at::Tensor& x) {
    return rpc::rpc_sync<at::Tensor>(next, "scale", x * x, 3);
  });
}

std::ptrdiff_t count_entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

TEST(Start, NoPeerCanBeTooEarlyWhereverAWorkerIsDelayed) {
  run_ranks({3}, [](const Group& world) {
    register_chain();
    const auto descriptors = count_entries("/proc/self/fd");
    for (int seed = 0; seed < 200; ++seed) {
      std::mt19937 random(seed);
      const std::chrono::microseconds delay(random() % 20'000);
      const bool is_slow = world.rank() == seed / kPhases % 3;
      const auto before = [&](rpc::StartupPhase phase) {
        if (is_slow && static_cast<int>(phase) == seed % kPhases) {
          std::this_thread::sleep_for(delay);
        }
      };
      rpc::start_agent(name_of(world.rank()), Internals::comm(world), {}, {before});
      expect_right_gradients(world.rank());
      rpc::shutdown();
    }
    // There may be fewer: the connection to a rank that has already left is closed.
    EXPECT_LE(count_entries("/proc/self/fd"), descriptors);
  });
}

TEST(Start, WouldRaceIfAWorkerServedBeforeItsServicesExist) {
  run_ranks({2}, [](const Group& world) {
    const auto before = [&](rpc::StartupPhase phase) {
      if (world.rank() == 1 && phase == rpc::StartupPhase::MakeServices) {
        world.barrier();
      }
    };
    rpc::start_agent(name_of(world.rank()), Internals::comm(world), {}, {before, true});
    if (world.rank() == 0) {
      EXPECT_THAT(error_of<rpc::RemoteError>([] { rpc::rpc_sync(1, "isograd.explore"); }),
                  HasSubstr("No function"));
      world.barrier();
    }
    world.barrier();
    rpc::shutdown();
  });
}

TEST(Start, FailsOnEveryWorkerAndCanBeTriedAgain) {
  run_ranks({3}, [](const Group& world) {
    register_chain();
    const std::string own = name_of(world.rank());
    const bool is_odd = world.rank() == 2;
    const auto refusal = [&](const std::string& name, const rpc::Options& options = {}) {
      return error_of<UsageError>(
          [&] { rpc::init_rpc(is_odd ? name : own, world, is_odd ? options : rpc::Options()); });
    };
    EXPECT_THAT(refusal("w0"), HasSubstr("\"w0\" is not unique: ranks 0 and 2"));
    EXPECT_THAT(refusal("a b"), HasSubstr("on rank 2: A worker's name"));
    EXPECT_THAT(refusal(own, {.num_worker_threads = 0}), HasSubstr("num_worker_threads is 0"));
    EXPECT_THAT(refusal(own, {.device_maps = {{"nobody", {}}}}), HasSubstr("\"nobody\""));

    rpc::init_rpc(own, world);
    EXPECT_THAT(refusal(own), HasSubstr("already initialized"));
    expect_right_gradients(world.rank());
    rpc::shutdown();
  });
}

TEST(Start, RefusesSecretsThatDifferOrAreShort) {
  const std::string secret(32, 's');
  for (const auto& [odd, message] : std::map<std::string, std::string>{
           {std::string(32, 't'), "differs"}, {"", "differs"}, {"short", "too short"}}) {
    const ScratchFolder folder;
    fork_ranks({3}, [&](int rank) {
      // NOLINTNEXTLINE(concurrency-mt-unsafe)
      ::setenv("ISOGRAD_SECRET", (rank == 1 ? odd : secret).c_str(), 1);
      const Group world = init({"file://" + (folder.path() / "file").string(), rank, 3});
      EXPECT_THAT(error_of<UsageError>([&] { rpc::init_rpc(name_of(rank), world); }),
                  HasSubstr(message));
    });
  }
}

TEST(Start, NoServedCallIsTheFirstToUseTheAutogradEngine) {
  run_ranks({2}, [](const Group& world) {
    using torch::autograd::Engine;
    static std::thread::id first_user;
    torch::autograd::set_default_engine_stub([]() -> Engine& {
      static std::once_flag once;
      std::call_once(once, [] { first_user = std::this_thread::get_id(); });
      return Engine::get_base_engine();
    });
    rpc::register_function("exp",
                           [] { return at::zeros({}).requires_grad_().exp().item<double>(); });
    rpc::init_rpc(name_of(world.rank()), world);
    EXPECT_EQ(rpc::rpc_sync<double>(1 - world.rank(), "exp"), 1);
    rpc::shutdown();
    EXPECT_EQ(first_user, std::this_thread::get_id());
  });
}

TEST(Start, TakesAPartOfTheWorld) {
  run_ranks({3}, [](const Group& world) {
    const Group part = world.split(world.rank() == 0 ? 0 : 1, -world.rank());
    rpc::register_function("rank", [&] { return world.rank(); });
    rpc::init_rpc(name_of(part.rank()), part);
    EXPECT_EQ(rpc::rpc_sync<int>("w0", "rank"), world.rank() == 0 ? 0 : 2);
    rpc::shutdown();
  });
}

}  // namespace
}  // namespace isograd::testing

#include "rpc/pending_calls.h"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "rpc/workers.h"

namespace isograd::testing {
namespace {

using rpc::rpc_async;
using rpc::rpc_sync;
using ::testing::AllOf;
using ::testing::HasSubstr;

TEST(Calls, ReachWorkersByNameRankAndInfo) {
  const auto prepare = [] {
    rpc::register_function("greet", [](const std::string& word, int times) {
      return std::pair(word + rpc::get_worker_info().name, times + 1);
    });
  };
  run_workers({{3}, {}, prepare}, [](const Group& world) {
    EXPECT_EQ(rpc::get_worker_info(), (rpc::WorkerInfo{name_of(world.rank()), world.rank()}));
    using Greeting = std::pair<std::string, int>;
    for (int rank = 0; rank < 3; ++rank) {
      const Greeting expected{"hi " + name_of(rank), 3};
      EXPECT_EQ(rpc_sync<Greeting>(rank, "greet", "hi ", 2), expected);
      EXPECT_EQ(rpc_async<Greeting>(name_of(rank), "greet", "hi ", 2).wait(), expected);
      EXPECT_EQ(rpc_sync<Greeting>(rpc::get_worker_info(name_of(rank)), "greet", "hi ", 2),
                expected);
    }
  });
}

TEST(Calls, TakeLargeTensorsAsTheyWereWhenTheCallWasMade) {
  run_workers({{2}}, [](const Group& world) {
    const at::Tensor tensor = at::arange(3'000'001, at::kInt);
    std::vector<rpc::Future<at::Tensor>> echoes;
    for (int step = 0; step < 6; ++step) {
      echoes.push_back(rpc_async<at::Tensor>(1 - world.rank(), "echo", tensor));
      tensor.add_(1);
    }
    for (int step = 0; step < 6; ++step) {
      EXPECT_TRUE(echoes[step].wait().equal(tensor - 6 + step));
    }
  });
}

TEST(Calls, TakeAnRRefInPlaceOfAValueThatCannotTravel) {
  using Local = std::shared_ptr<int>;
  const auto prepare = [] {
    rpc::register_function("read", [](const Local& value) { return *value; });
    rpc::register_function("read_own",
                           [](const rpc::RRef<Local>& own) { return *own.local_value(); });
    rpc::register_function("ask_owner", [](const rpc::RRef<Local>& value) {
      return rpc_sync<int>(value.owner(), "read_own", value);
    });
  };
  run_caller({{2}, {}, prepare}, [] {
    const Local value = std::make_shared<int>(7);
    EXPECT_THAT(error_of<UsageError>([&] { rpc_sync(1, "read", value); }),
                HasSubstr("Pass an RRef"));
    EXPECT_EQ(rpc_sync<int>(1, "ask_owner", rpc::RRef(value)), 7);
  });
}

TEST(Calls, ReportErrorsWithTheirTypeTextAndWorker) {
  const auto prepare = [] {
    rpc::register_function("throw", [] { throw std::out_of_range("row 7"); });
    rpc::register_function("relay", [] { rpc_sync(2, "throw"); });
    rpc::register_function("local", [] { return std::make_shared<int>(); });
    rpc::register_function("shut_down", [] { rpc::shutdown(); });
  };
  run_caller({{3}, {}, prepare}, [] {
    try {
      rpc_async(1, "throw").wait();
      ADD_FAILURE();
    } catch (const rpc::RemoteError& error) {
      EXPECT_EQ(std::tie(error.worker(), error.type(), error.text()),
                std::tuple("w1", "std::out_of_range", "row 7"));
    }
    const auto remote_error = [](const char* function, auto... arguments) {
      return error_of<rpc::RemoteError>([&] { rpc_sync(1, function, arguments...); });
    };
    EXPECT_THAT(remote_error("relay"),
                AllOf(HasSubstr("\"w1\""), HasSubstr("\"w2\", std::out_of")));
    EXPECT_THAT(remote_error("nothing"), HasSubstr("No function is registered as \"nothing\""));
    EXPECT_THAT(remote_error("scale", 1), HasSubstr("takes 2 arguments, but got 1"));
    EXPECT_THAT(remote_error("scale", "x", 1), HasSubstr("needs a tensor, but got a string"));
    EXPECT_THAT(remote_error("add", at::ones(2), at::ones(3)), HasSubstr("must match the size"));
    EXPECT_THAT(remote_error("local"), HasSubstr("cannot travel"));
    EXPECT_THAT(remote_error("shut_down"), HasSubstr("shutdown would wait"));

    EXPECT_THAT(error_of<UsageError>([] { rpc_sync("w9", "echo", 1); }), HasSubstr("\"w9\""));
    EXPECT_THAT(error_of<UsageError>([] { rpc_sync(3, "echo", 1); }), HasSubstr("rank 3"));
    EXPECT_THAT(error_of<UsageError>([] { rpc_sync({1, 0s}, "echo", 1); }), HasSubstr("positive"));
    EXPECT_THAT(error_of<UsageError>([] { rpc::register_function("echo", [] {}); }),
                HasSubstr("already registered"));
    EXPECT_EQ(rpc_sync<int>(1, "echo", 5), 5);
  });
}

TEST(Calls, TimeOutAndTheOthersGoOn) {
  const auto prepare = [] { rpc::register_function("never", [] { return rpc::Future<>(); }); };
  run_caller({{2}, {}, prepare}, [] {
    EXPECT_THAT(error_of<TimeoutError>([] { rpc_sync({"w1", 50ms}, "never"); }),
                HasSubstr("never from worker \"w1\" (rank 1) within 0.05 s"));
    error_of<TimeoutError>([] { rpc_async({1, 50ms}, "never").wait(); });
    EXPECT_EQ(rpc_sync<int>(1, "echo", 5), 5);
  });
}

TEST(Calls, ThatWaitForFurtherCallsDoNotStarveOneThread) {
  const auto prepare = [] {
    rpc::register_function("bounce", [](int left) {
      return left == 0 ? 0 : 1 + rpc_async<int>(left % 2, "bounce", left - 1).wait();
    });
  };
  run_workers({{2}, {.num_worker_threads = 1}, prepare}, [](const Group& world) {
    EXPECT_EQ(rpc_sync<int>(0, "bounce", 300), 300);
    // More calls than may be pending at once, and more than may wait in the pool.
    std::vector<rpc::Future<int>> chains;
    chains.reserve(1500);
    for (int chain = 0; chain < 1500; ++chain) {
      chains.push_back(rpc_async<int>(1 - world.rank(), "bounce", 3));
    }
    for (const auto& chain : chains) {
      EXPECT_EQ(chain.wait(), 3);
    }
  });
}

TEST(Calls, RunOnAtMostTheGivenNumberOfThreads) {
  static std::atomic<int> running{0};
  const auto prepare = [] {
    rpc::register_function("crowd", [] {
      const int count = ++running;
      std::this_thread::sleep_for(20ms);
      --running;
      return count;
    });
  };
  run_caller({{2}, {.num_worker_threads = 2}, prepare}, [] {
    std::vector<rpc::Future<int>> counts;
    counts.reserve(12);
    for (int call = 0; call < 12; ++call) {
      counts.push_back(rpc_async<int>(1, "crowd"));
    }
    for (const auto& count : counts) {
      EXPECT_LE(count.wait(), 2);
    }
  });
}

TEST(Calls, BlockOnceTooManyAreUnansweredAndFunctionsCanAnswerLater) {
  const auto prepare = [] {
    static const rpc::Future<int> signal;
    rpc::register_function("later", [](int n) {
      return signal.then([n](const rpc::Future<int>& done) { return done.wait() + n; });
    });
    rpc::register_function("give", [] { signal.set_result(10); });
    rpc::register_function("relay", [] { rpc_sync(1, "give"); });
  };
  run_caller({{2}, {.num_worker_threads = 1}, prepare}, [] {
    std::vector<rpc::Future<int>> sums;
    sums.reserve(rpc::PendingCalls::kCountLimit);
    for (std::size_t n = 0; n < rpc::PendingCalls::kCountLimit; ++n) {
      sums.push_back(rpc_async<int>(1, "later", n));
    }
    EXPECT_THAT(error_of<TimeoutError>([] { rpc_async({1, 50ms}, "echo", 1); }),
                HasSubstr("1024 earlier calls"));
    rpc_sync(0, "relay");
    for (int n = 0; n < std::ssize(sums); ++n) {
      EXPECT_EQ(sums[n].wait(), 10 + n);
    }
  });
}

class DeadWorker : public ::testing::TestWithParam<int> {};

TEST_P(DeadWorker, FailsItsCallsByNameAndTheOthersGoOn) {
  const int dead = GetParam();
  run_workers({{.size = 4, .killed = {dead}}}, [&](const Group& world) {
    const auto named = HasSubstr("worker \"" + name_of(dead) + "\"");
    if (world.rank() == 1) {
      const auto pending = rpc_async({dead, rpc::kNoTimeout}, "sleep", 600'000);
      EXPECT_THAT(error_of<PeerError>([&] { rpc_sync(dead, "die"); }), named);
      EXPECT_THAT(error_of<PeerError>([&] { pending.wait(); }), named);
      EXPECT_THAT(error_of<PeerError>([&] { rpc_sync(dead, "echo", 1); }), named);
      EXPECT_EQ(rpc_sync<int>(2, "echo", 5), 5);
    }
  });
}

// Rank 0 collects the reports of the shutdown, which the others have begun.
INSTANTIATE_TEST_SUITE_P(Rpc, DeadWorker, ::testing::Values(0, 3));

TEST(Calls, ToAWorkerThatDiedFailEvenWhileItsChildLives) {
  const auto prepare = [] {
    rpc::register_function("fork", [] {
      const pid_t child = ::fork();
      if (child == 0) {
        ::sleep(100);  // NOLINT(concurrency-mt-unsafe)
        ::_exit(0);
      }
      return child;
    });
  };
  run_caller({{.size = 2, .killed = {1}}, {}, prepare}, [] {
    const auto child = rpc_sync<pid_t>(1, "fork");
    error_of<PeerError>([] { rpc_sync({1, 30s}, "die"); });
    EXPECT_EQ(::kill(child, SIGKILL), 0);
  });
}

TEST(Shutdown, WaitsForCallsThatNobodyWaitsFor) {
  static std::atomic<int> hops{0};
  run_ranks({3}, [](const Group& world) {
    rpc::register_function("hop", [&](int left) {
      std::this_thread::sleep_for(5ms);
      ++hops;
      if (left > 0) {
        rpc_async((world.rank() + 1) % 3, "hop", left - 1);
      }
    });
    rpc::init_rpc(name_of(world.rank()), world);
    if (world.rank() == 2) {
      rpc_async(0, "hop", 29);
    }
    rpc::shutdown();
    EXPECT_EQ(hops, 10);
    EXPECT_THAT(error_of<UsageError>([] { rpc_sync(0, "hop", 0); }), HasSubstr("not running"));
  });
}

TEST(Shutdown, ThatIsAbruptOrLateFailsThePendingCalls) {
  run_ranks({2}, [](const Group& world) {
    rpc::register_function("never", [] { return rpc::Future<>(); });
    rpc::init_rpc(name_of(world.rank()), world);
    const auto pending = rpc_async({1 - world.rank(), rpc::kNoTimeout}, "never");
    world.barrier();
    if (world.rank() == 0) {
      EXPECT_THAT(error_of<TimeoutError>([] { rpc::shutdown({.timeout = 50ms}); }),
                  HasSubstr("still had calls"));
    }
    error_of<PeerError>([&] { pending.wait(); });
    if (world.rank() == 1) {
      rpc::shutdown({.graceful = false});
    }
  });
}

TEST(Shutdown, IsNotNeededBeforeExit) {
  run_ranks({2}, [](const Group& world) {
    register_basics();
    rpc::init_rpc(name_of(world.rank()), world);
    rpc_async(1 - world.rank(), "sleep", 50);
    static const auto kept = rpc::remote<int>(1 - world.rank(), "echo", 1);
  });
}

TEST(Shutdown, ExitStopsFunctionsBeforeItDestroysWhatTheyMade) {
  run_ranks({1}, [](const Group& world) {
    static std::atomic<bool> is_running{false};
    rpc::register_function("linger", [] {
      static const auto made = c10::make_scope_exit([] {
        if (is_running) {
          std::_Exit(1);
        }
      });
      is_running = true;
      std::this_thread::sleep_for(300ms);
      is_running = false;
    });
    rpc::init_rpc("alone", world);
    rpc_async(0, "linger");
    EXPECT_TRUE(eventually([] { return is_running.load(); }));
  });
}

}  // namespace
}  // namespace isograd::testing

#include <fcntl.h>
#include <isograd/isograd.h>
#include <sys/resource.h>
#include <torch/torch.h>
#include <nlohmann/json.hpp>

#include <cmath>
#include <csignal>
#include <fstream>
#include <thread>

#include "base/text.h"
#include "support/ranks.h"
#include "support/warnings.h"

namespace isograd::testing {
namespace {

namespace nn = torch::nn;
using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using ::testing::MatchesRegex;
using Json = nlohmann::json;

class Trace : public ::testing::Test {
 protected:
  [[nodiscard]] Ranks traced(int size, const std::string& transport = "auto") const {
    return {size, {{"ISOGRAD_TRACE", file_}, {"ISOGRAD_TRANSPORT", transport}}};
  }

  [[nodiscard]] Json read() const { return Json::parse(std::ifstream(file_)); }

  /// Each span of `rank` as "category: name", once it has checked that they nest as Perfetto needs.
  [[nodiscard]] std::multiset<std::string> spans_of(int rank) const {
    std::multiset<std::string> names;
    std::map<int, std::vector<std::pair<std::int64_t, std::int64_t>>> threads;
    const Json trace = read();
    for (const Json& event : trace["traceEvents"]) {
      if (event["ph"] == "X" && event["pid"] == rank) {
        names.insert(event.value("cat", "") + ": " + event.value("name", ""));
        const auto nanoseconds = [&](const char* key) {
          return std::llround(event[key].get<double>() * 1000);
        };
        threads[event["tid"]].emplace_back(nanoseconds("ts"), -nanoseconds("dur"));
      }
    }
    for (auto& [thread, spans] : threads) {
      std::ranges::sort(spans);
      std::vector<std::int64_t> ends;
      for (const auto& [begin, minus_length] : spans) {
        std::erase_if(ends, [now = begin](std::int64_t end) { return end <= now; });
        EXPECT_TRUE(ends.empty() || begin - minus_length <= ends.back());
        ends.push_back(begin - minus_length);
      }
    }
    return names;
  }

  /// Runs ranks that join their job in `body`, and returns what they print.
  std::vector<std::string> said_by(const Ranks& ranks,
                                   const std::function<void(const Group&)>& body) const {
    const Warnings warnings;
    run_ranks(ranks, body);
    return warnings.lines();
  }

  ScratchFolder folder_;
  std::string file_ = folder_.path() / "trace.json";
};

nn::Sequential make_model() {
  return nn::Sequential(nn::Linear(128, 128), nn::Linear(128, 128), nn::Linear(128, 128));
}

TEST_F(Trace, HasEveryRanksStepsAndNamesTheSlowest) {
  for (const char* transport : {"auto", "gloo"}) {
    const auto lines = said_by(traced(3, transport), [](const Group& world) {
      nn::Sequential model = make_model();
      ShardedOptimizer optimizer(model->parameters(), torch::optim::AdamWOptions(), world);
      const DataParallel parallel(model, optimizer, {.bucket_bytes = 70000});
      for (int step = 0; step < 5; ++step) {
        std::this_thread::sleep_for(std::chrono::milliseconds(world.rank() == 1 ? 400 : 0));
        optimizer.zero_grad();
        model->forward(torch::ones({2, 128})).sum().backward();
        optimizer.step();
      }
      world.all_reduce_async(torch::ones(3)).wait();
    });
    EXPECT_THAT(lines,
                ElementsAre(MatchesRegex(
                    "isograd: 3 ranks spent [0-9.]+% of the time waiting. The slowest was "
                    "rank 1, which waited [0-9.]+%. A step took [0-9.]+ ms and sent [0-9.]+ KiB "
                    "per rank. The timeline is in " +
                    file_)));
    for (int rank = 0; rank < 3; ++rank) {
      const auto spans = spans_of(rank);
      EXPECT_EQ(spans.count("backward: backward"), 5) << "The second job must start afresh.";
      EXPECT_EQ(spans.count("update: update"), 5);
      EXPECT_GE(spans.count("bucket: bucket"), 15);
      EXPECT_THAT(spans, IsSupersetOf({"call: all_reduce", "wait: wait"}));
    }
    const Json totals = read()["otherData"];
    EXPECT_GT(totals["waited"], 2 * 4 * 0.4 / 2);
    EXPECT_LT(totals["waited"], totals["seconds"]);
  }
}

TEST_F(Trace, HasPipelineActionsAndRemoteCalls) {
  run_ranks(traced(2), [](const Group& world) {
    Pipeline pipeline(make_model(),
                      [](const at::Tensor& y, const at::Tensor& t) { return (y * t).mean(); },
                      world, {.microbatches = 3});
    pipeline.forward_backward(torch::ones({6, 128}), torch::ones({6, 128}));
    rpc::register_function("say \"one\"\xff", [] { return 1; });
    rpc::init_rpc(text("worker", world.rank()), world);
    if (world.rank() == 0) {
      rpc::rpc_sync<int>(1, "say \"one\"\xff");
    }
    rpc::shutdown();
  });
  for (int rank = 0; rank < 2; ++rank) {
    const auto spans = spans_of(rank);
    EXPECT_EQ(spans.count(text("pipeline: forward of part ", rank)), 3);
    EXPECT_EQ(spans.count(text("pipeline: backward of part ", rank)), 3);
    EXPECT_EQ(spans.count(text(rank == 0 ? "rpc" : "serving", ": say \"one\"\uFFFD")), 1);
  }
}

TEST_F(Trace, OpensAfterARankIsKilled) {
  Ranks ranks = traced(2);
  ranks.killed = {1};
  const auto lines = said_by(ranks, [](const Group& world) {
    for (int call = 0; call < 10000; ++call) {
      world.barrier();
    }
    if (world.rank() == 1) {
      std::ignore = std::raise(SIGKILL);
    }
    error_of<PeerError>([&] { world.barrier(); });
  });
  EXPECT_THAT(lines, Contains(HasSubstr("1 of 2 ranks (the others died")));
  EXPECT_EQ(spans_of(0).count("call: barrier"), 10001);
  EXPECT_GT(spans_of(1).count("call: barrier"), 5000);
}

TEST_F(Trace, ARankThatKeepsTheFileLockedHoldsUpNoOther) {
  run_ranks(traced(2), [&](const Group& world) {
    const Descriptor own(::open(file_.c_str(), O_RDWR));
    struct flock lock{.l_type = F_WRLCK, .l_len = 1};
    EXPECT_TRUE(world.rank() == 0 || ::fcntl(own.get(), F_OFD_SETLKW, &lock) == 0);
    for (int call = 0; call < 10000; ++call) {
      world.barrier();
    }
  });
  EXPECT_EQ(spans_of(0).count("call: barrier"), 10000);
}

TEST_F(Trace, AFullDiskCostsAWarningAndLeavesAFileThatOpens) {
  run_ranks(traced(1), [](const Group& world) {
    const Warnings warnings;
    std::ignore = std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{400000, 400000};
    ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &limit), 0);
    for (int call = 0; call < 10000; ++call) {
      world.barrier();
    }
    EXPECT_THAT(warnings.lines(), ElementsAre(AllOf(HasSubstr("ends here"), HasSubstr("large"))));
  });
  EXPECT_GT(spans_of(0).count("call: barrier"), 1000);
}

TEST_F(Trace, ALaterJobOfTheProcessContinuesIt) {
  fork_ranks(traced(1), [](int) {
    init().barrier();
    const Group second = init();
    init().barrier();
    second.barrier();
  });
  EXPECT_EQ(spans_of(0).count("call: barrier"), 3);
}

TEST_F(Trace, OverwritesNothingElse) {
  std::ofstream(file_) << "import torch";
  const auto refusal = [](const std::string& path, const std::string& reason) {
    fork_ranks({1, {{"ISOGRAD_TRACE", path}}}, [&](int) {
      EXPECT_THAT(error_of<UsageError>([] { init(); }), AllOf(HasSubstr(path), HasSubstr(reason)));
    });
  };
  refusal(file_, "not a trace of isograd's");
  refusal(folder_.path(), "Is a directory");
  refusal(folder_.path() / "absent/trace.json", "No such file");
  refusal("/dev/null", "not a regular file");
  EXPECT_EQ(std::filesystem::file_size(file_), 12);
}

}  // namespace
}  // namespace isograd::testing

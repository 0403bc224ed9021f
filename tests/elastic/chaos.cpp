#include "elastic/chaos.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <fstream>
#include <random>
#include <regex>
#include <thread>

#include "base/deadline.h"
#include "base/text.h"
#include "elastic/program.h"
#include "support/port.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

constexpr int kSteps = 14;
constexpr std::size_t kMostProcesses = 12;
constexpr std::chrono::seconds kUntilHung{100};

/// Memory that the test shares with the processes.
struct Board {
  struct Result {
    std::atomic<bool> has_joined;
    std::uint64_t checksum;
    int rank;
    int size;
    std::array<char, 600> error;
  };

  /// No process begins a step from this one on.
  std::atomic<int> gate;
  std::atomic<int> steps_done;
  /// The first loss that any process has seen for each step, and whether another has differed.
  std::array<std::atomic<float>, kSteps> losses;
  std::atomic<bool> losses_differ;
  std::array<Result, kMostProcesses> results;
};

class ChaoticJob {
 public:
  ChaoticJob(unsigned seed, const Network* network)
      : random_(seed),
        network_(network),
        level_(static_cast<int>(seed % 4)),
        is_careful_(draw(2) == 0),
        has_manager_(draw(2) == 0),
        has_silences_(draw(network != nullptr ? 2 : 4) == 0),
        uses_file_(draw(2) == 0),
        board_(*static_cast<Board*>(::mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE,
                                           MAP_SHARED | MAP_ANONYMOUS, -1, 0))) {}
  ChaoticJob(const ChaoticJob&) = delete;
  ChaoticJob& operator=(const ChaoticJob&) = delete;
  ~ChaoticJob() { ::munmap(&board_, sizeof(Board)); }

  JobEnd run() {
    board_.gate = kSteps;
    start(0, {}, /*is_reference=*/true);
    await([&] { return running().empty(); });
    board_.steps_done = 0;
    board_.gate = 1;
    const int size = 2 + draw(4);
    for (int rank = 0; rank < size; ++rank) {
      start(network_ != nullptr ? rank % Network::kHosts : 0,
            {.address = address_on(0), .rank = rank, .world_size = size}, false);
    }
    // A careful job gets two steps between its faults, and so must survive them.
    for (int step = 1; step < kSteps - 3; step += 2 + draw(3)) {
      advance_to(step);
      board_.gate = step + 1;
      for (int faults = is_careful_ ? 1 : 1 + draw(3); faults > 0; --faults) {
        std::this_thread::sleep_for(
            std::chrono::microseconds(draw(2) == 0 ? draw(3000) : draw(25000)));
        cause_fault();
      }
      advance_to(step + 2);
      mend();
    }
    board_.gate = kSteps;
    await([&] { return members().empty(); });
    // A joiner that came too late may wait for a job until its time-out.
    for (const std::size_t late : running()) {
      kill(late);
    }
    await([&] { return running().empty(); });
    return judge();
  }

 private:
  struct Process {
    pid_t pid = 0;
    int host = 0;
    bool is_founder = false;
    bool was_killed = false;
    bool is_stopped = false;
    std::optional<int> status;
  };

  int draw(int count) { return static_cast<int>(random_() % count); }

  [[nodiscard]] std::string address_on(int host) const {
    return uses_file_
               ? "file://" + (folder_.path() / "meet").string()
               : text("tcp://", network_ != nullptr ? text("10.0.0.", host + 1) : "127.0.0.1", ":",
                      port_);
  }

  void start(int host, const InitOptions& init, bool is_reference) {
    const std::size_t index = processes_.size();
    static_cast<void>(std::fflush(nullptr));
    const pid_t pid = ::fork();
    if (pid == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (network_ != nullptr) {
        network_->enter(host);
      }
      be_process(board_.results.at(index), init, is_reference);
    }
    processes_.push_back({pid, host, init.rank.has_value() || is_reference});
  }

  // NOLINTBEGIN(concurrency-mt-unsafe): a forked child has one thread.
  [[noreturn]] void be_process(Board::Result& result, InitOptions init, bool is_reference) {
    static_cast<void>(std::freopen((folder_.path() / "log").c_str(), "a", stderr));
    static_cast<void>(std::setvbuf(stderr, nullptr, _IONBF, 0));
    ::setenv("ISOGRAD_PEER_TIMEOUT", has_silences_ ? "1.5" : "60", 1);
    ::setenv("ISOGRAD_SECRET", "a secret for this test alone", 1);
    at::set_num_threads(1);
    init.exact = true;
    try {
      CheckpointManager manager(folder_.path() / "steps", 2);
      const bool saves = has_manager_ && !is_reference;
      ElasticProgram program({.sharding = is_reference ? 0 : level_,
                              .checkpoints = saves ? &manager : nullptr,
                              .init = init});
      train(program, result, saves ? &manager : nullptr);
      result.checksum = program.model->checksum();
      result.rank = program.trainer->rank();
      result.size = program.trainer->size();
    } catch (const std::exception& error) {
      std::string_view(error.what()).copy(result.error.data(), result.error.size() - 1);
    }
    std::exit(0);
  }
  // NOLINTEND(concurrency-mt-unsafe)

  void train(ElasticProgram& program, Board::Result& result, CheckpointManager* manager) {
    ElasticTrainer& trainer = *program.trainer;
    result.has_joined = true;
    while (trainer.steps() < kSteps) {
      while (trainer.steps() >= board_.gate) {
        std::this_thread::sleep_for(std::chrono::microseconds(200));
      }
      const float loss = program.step();
      const auto steps = static_cast<int>(trainer.steps());
      float first = 0;
      if (!board_.losses.at(steps - 1).compare_exchange_strong(first, loss) && first != loss) {
        board_.losses_differ = true;
      }
      if (manager != nullptr && steps % 3 == 1) {
        manager->save(steps, {.model = trainer});
      } else if (manager != nullptr && steps % 3 == 2) {
        save(folder_.path() / "one", {.model = trainer});
      }
      board_.steps_done = std::max<int>(board_.steps_done, steps);
    }
  }

  std::vector<std::size_t> running() {
    std::vector<std::size_t> indices;
    for (std::size_t index = 0; index < processes_.size(); ++index) {
      Process& process = processes_[index];
      if (int status = 0; !process.status && ::waitpid(process.pid, &status, WNOHANG) > 0) {
        process.status = status;
      }
      if (!process.status) {
        indices.push_back(index);
      }
    }
    return indices;
  }

  /// The running processes that are in the job, as far as the test can tell.
  std::vector<std::size_t> members() {
    std::vector<std::size_t> indices = running();
    std::erase_if(indices, [&](std::size_t index) {
      const Process& process = processes_[index];
      return process.was_killed || process.is_stopped ||
             !(process.is_founder || board_.results.at(index).has_joined);
    });
    return indices;
  }

  void await(const std::function<bool()>& condition) {
    for (const Deadline limit(kUntilHung); !condition();
         std::this_thread::sleep_for(Milliseconds(1))) {
      if (limit.passed()) {
        ADD_FAILURE() << "The job hangs.";
        std::ranges::for_each(running(), [&](std::size_t index) { kill(index); });
        return;
      }
    }
  }

  void advance_to(int step) {
    board_.gate = std::max<int>(board_.gate, step);
    await([&] { return board_.steps_done >= step || members().empty(); });
  }

  void kill(std::size_t index) {
    processes_[index].was_killed = true;
    ::kill(processes_[index].pid, SIGKILL);
  }

  void cause_fault() {
    const std::vector<std::size_t> inside = members();
    if (inside.empty()) {
      return;
    }
    const std::size_t index = inside[draw(static_cast<int>(inside.size()))];
    Process& victim = processes_[index];
    const auto on_host = std::ranges::count_if(
        inside, [&](std::size_t other) { return processes_[other].host == victim.host; });
    const int kind = inside.size() < 2 ? 0 : draw(has_silences_ ? 5 : 3);
    // A silent minority is dropped. Of equal sides only the older goes on.
    const bool is_outvoted = 2 * (kind == 4 ? on_host : 1) < std::ssize(inside);
    const bool may_fall_silent = network_ == nullptr || is_outvoted || !is_careful_;
    if (kind == 0 && processes_.size() < kMostProcesses) {
      events_ += text("join at ", board_.steps_done.load(), "; ");
      start(network_ != nullptr ? draw(Network::kHosts) : 0, {.address = address_on(victim.host)},
            false);
    } else if (kind == 4 && network_ != nullptr && may_fall_silent) {
      events_ += text("cut host ", victim.host, " at ", board_.steps_done.load(), "; ");
      network_->cut_off(victim.host, true);
      cut_hosts_.push_back(victim.host);
    } else if (kind >= 3 && may_fall_silent) {
      events_ += text("stop ", index, " at ", board_.steps_done.load(), "; ");
      victim.is_stopped = true;
      ::kill(victim.pid, SIGSTOP);
    } else if (kind > 0) {
      events_ += text("kill ", index, " at ", board_.steps_done.load(), "; ");
      kill(index);
    }
  }

  /// Wakes the stopped processes and mends the network, after the job has gone on or has ended.
  void mend() {
    std::vector<std::size_t> outside;
    for (const std::size_t index : running()) {
      Process& process = processes_[index];
      const bool was_cut = std::ranges::count(cut_hosts_, process.host) > 0;
      if (process.is_stopped || (was_cut && board_.results.at(index).has_joined)) {
        outside.push_back(index);
      }
      if (std::exchange(process.is_stopped, false)) {
        ::kill(process.pid, SIGCONT);
      }
    }
    for (const int host : std::exchange(cut_hosts_, {})) {
      network_->cut_off(host, false);
    }
    if (is_careful_) {
      await([&] {
        const std::vector<std::size_t> left = running();
        return std::ranges::find_first_of(left, outside) == left.end();
      });
    }
  }

  JobEnd judge() {
    static const std::regex stated(
        "The job has dropped this process|too few ranks are left on its side|"
        "No rank is left with all of the state|A rank was lost while|The job ended before");
    std::stringstream log;
    log << std::ifstream(folder_.path() / "log").rdbuf();
    SCOPED_TRACE(text("level ", level_, is_careful_ ? ", careful" : "",
                      has_manager_ ? ", with checkpoints" : "", ": ", events_, "\n", log.str()));
    std::vector<int> ranks;
    std::string errors;
    int size = 0;
    for (std::size_t index = 1; index < processes_.size(); ++index) {
      const Board::Result& result = board_.results.at(index);
      if (processes_[index].was_killed) {
        continue;
      }
      EXPECT_EQ(processes_[index].status, 0) << "process " << index;
      if (result.error.front() != 0) {
        errors += text(index, ": ", result.error.data(), "\n");
        EXPECT_TRUE(std::regex_search(result.error.data(), stated))
            << index << ": " << result.error.data();
        continue;
      }
      EXPECT_EQ(result.checksum, board_.results[0].checksum) << "process " << index;
      ranks.push_back(result.rank);
      size = result.size;
    }
    EXPECT_FALSE(board_.losses_differ);
    // Two sides would each have a rank 0.
    std::ranges::sort(ranks);
    EXPECT_EQ(std::ranges::adjacent_find(ranks), ranks.end());
    EXPECT_EQ(std::ssize(ranks), size);
    EXPECT_TRUE(!ranks.empty() || !is_careful_) << errors;
    return ranks.empty() ? JobEnd::StatedError : JobEnd::SameBits;
  }

  std::mt19937 random_;
  const Network* const network_;
  const int level_;
  const bool is_careful_;
  const bool has_manager_;
  const bool has_silences_;
  const bool uses_file_;
  const ScratchFolder folder_;
  const int port_ = reserve_port();
  Board& board_;
  /// The first is the reference, which runs alone.
  std::vector<Process> processes_;
  std::vector<int> cut_hosts_;
  std::string events_;
};

}  // namespace

JobEnd run_chaotic_job(unsigned seed, const Network* network) {
  SCOPED_TRACE(text("seed ", seed));
  return ChaoticJob(seed, network).run();
}

}  // namespace isograd::testing

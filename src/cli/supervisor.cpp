#include "cli/supervisor.h"

#include <sys/wait.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>

#include "base/text.h"

namespace isograd::cli {
namespace {

/// How long helpers that outlive the ranks get to finish, for example to flush a log.
constexpr Milliseconds kLinger{500};
/// A process that belongs to another user, or is stuck in a driver, survives SIGKILL.
constexpr Milliseconds kGiveUpKilling{30'000};
/// How long a stopped job waits for a reader to take the last output.
constexpr Milliseconds kGiveUpWriting{2000};
/// The loop sleeps at most this long, so that deadlines need no timer.
constexpr Milliseconds kTick{100};

class Supervisor {
 public:
  Supervisor(RankTable& ranks, const ProcessTree& tree, OutputForwarder& forwarder,
             const SignalQueue& signals, GracePeriods grace)
      : ranks_(ranks), tree_(tree), forwarder_(forwarder), signals_(signals), grace_(grace) {}

  JobOutcome run() {
    while (phase_ != StopPhase::Over && !(ranks_.running().empty() && tree_.members().empty())) {
      poll_once();
      escalate();
    }
    forwarder_.disconnect();
    // The first failure is printed last, where the other ranks' errors cannot bury it.
    if (!first_failure_.empty()) {
      forwarder_.announce(first_failure_);
    }
    phase_ = StopPhase::Over;
    const Deadline patience(kGiveUpWriting);
    while (!forwarder_.all_written() && !(outcome_.stop_signal != 0 && patience.passed())) {
      poll_once();
    }
    return outcome_;
  }

 private:
  /// Only a job that uses `should_stop` has the phase `Saving`.
  enum class StopPhase : std::uint8_t { Running, Waiting, Saving, Terminating, Killing, Over };

  void poll_once() {
    forwarder_.pump(signals_.descriptor(), kTick);
    while (const std::optional<Signal> signal = signals_.pop()) {
      if (signal->number == SIGCHLD) {
        // `waitpid(-1)` returns children in the order of their creation, but the signals come in
        // the order of their deaths, which tells who failed first.
        reap(signal->sender);
      } else if (signal->number == SIGWINCH) {
        forwarder_.resize();
      } else if (is_stop_signal(signal->number)) {
        stop(*signal);
      } else if (is_user_signal(signal->number)) {
        pass_on(signal->number);
      } else if (signal->number == kOrphanedSignal) {
        outcome_.stop_signal = SIGKILL;
        enter(StopPhase::Killing, kGiveUpKilling);
      }
    }
    // Several SIGCHLDs that are pending together arrive as one, so look for further children.
    while (reap(-1)) {
    }
    follow_ranks();
  }

  /// Collects the child `which`, or any for -1. Returns whether one had ended.
  bool reap(pid_t which) {
    int status = 0;
    const pid_t pid = ::waitpid(which, &status, WNOHANG);
    ranks_.note_end(pid, status);
    return pid > 0;
  }

  void follow_ranks() {
    if (phase_ == StopPhase::Running) {
      ranks_.update();
    }
    if (phase_ == StopPhase::Running && ranks_.is_over()) {
      if (const std::optional<RankTable::Failure> failure = ranks_.failure()) {
        const int status = failure->status;
        outcome_.status =
            WIFSIGNALED(status) ? kSignalStatus + WTERMSIG(status) : WEXITSTATUS(status);
        first_failure_ =
            text("rank ", failure->rank, " failed first: it ", describe_end(status), ".");
      }
      ranks_.kill_outsiders();
      enter(StopPhase::Waiting, grace_.to_end);
    }
    if (phase_ == StopPhase::Waiting && ranks_.running().empty() &&
        deadline_.remaining() > kLinger) {
      deadline_ = Deadline(kLinger);
    }
  }

  void stop(const Signal& signal) {
    if (outcome_.stop_signal != 0) {
      // Programs such as `timeout` send their signal twice, so only a second key press skips the
      // grace period.
      if (signal.from_keyboard) {
        enter(StopPhase::Killing, kGiveUpKilling);
      }
      return;
    }
    outcome_ = {.status = kSignalStatus + signal.number, .stop_signal = signal.number};
    if (signal.number == SIGTERM) {
      terminate();
      return;
    }
    if (!signal.from_keyboard) {
      tree_.send(signal.number);
    }
    enter(StopPhase::Waiting, grace_.to_end);
  }

  /// Signals the processes that use `should_stop`, and returns whether there are any. It spares the
  /// scripts that wait for them and the data loaders' workers that they need.
  [[nodiscard]] bool ask_to_save(int signal) const {
    const std::vector<pid_t> savers = tree_.topmost(uses_should_stop);
    for (const pid_t pid : savers) {
      ::kill(pid, signal);
    }
    return !savers.empty();
  }

  void terminate() {
    if (ask_to_save(SIGTERM)) {
      // A replacement would wait in vain for a job that is about to end.
      ranks_.kill_outsiders();
      enter(StopPhase::Saving, grace_.to_save);
    } else {
      tree_.send(SIGTERM);
      enter(StopPhase::Terminating, grace_.to_end);
    }
  }

  void pass_on(int signal) const {
    if (signal == SIGUSR1 && ask_to_save(signal)) {
      return;
    }
    for (const auto& [process, rank] : ranks_.running()) {
      // Under a wrapper script, the signal is meant for the program that handles it.
      const std::vector<pid_t> handlers =
          ProcessTree::topmost({process}, [&](pid_t pid) { return has_handler_for(pid, signal); });
      for (const pid_t pid : handlers.empty() ? std::vector{process} : handlers) {
        ::kill(pid, signal);
      }
    }
  }

  void escalate() {
    if (phase_ == StopPhase::Waiting && deadline_.passed()) {
      announce_sending(SIGTERM);
      terminate();
    } else if (phase_ == StopPhase::Saving &&
               (ranks_.running().empty() || deadline_.remaining() < grace_.to_end) &&
               tree_.topmost(uses_should_stop).empty()) {
      // The job has saved, and the processes that it has left get their own SIGTERM.
      terminate();
    } else if ((phase_ == StopPhase::Saving || phase_ == StopPhase::Terminating) &&
               deadline_.passed()) {
      announce_sending(SIGKILL);
      enter(StopPhase::Killing, kGiveUpKilling);
    } else if (phase_ == StopPhase::Killing && deadline_.passed()) {
      for (const pid_t pid : tree_.members()) {
        forwarder_.announce(text("process ", pid, " survived SIGKILL."));
      }
      phase_ = StopPhase::Over;
    }
    // Repeated on every turn, to catch processes that were forked during the last one.
    if (phase_ == StopPhase::Killing) {
      tree_.send(SIGKILL);
    }
  }

  /// Phases only advance.
  void enter(StopPhase phase, Milliseconds duration) {
    if (phase > phase_) {
      phase_ = phase;
      deadline_ = Deadline(duration);
    }
  }

  void announce_sending(int signal) {
    std::vector<int> ranks;
    for (const auto& [pid, rank] : ranks_.running()) {
      ranks.push_back(rank);
    }
    std::ranges::sort(ranks);
    if (!tree_.members().empty()) {
      forwarder_.announce(text("sending ", signal_name(signal), " to ",
                               ranks.empty() ? "what the ranks left running" : rank_list(ranks),
                               "."));
    }
  }

  RankTable& ranks_;
  const ProcessTree& tree_;
  OutputForwarder& forwarder_;
  const SignalQueue& signals_;
  GracePeriods grace_;

  StopPhase phase_ = StopPhase::Running;
  /// When the current phase ends. `Running` and `Over` have no deadline.
  Deadline deadline_{Milliseconds::max()};
  std::string first_failure_;
  JobOutcome outcome_;
};

}  // namespace

JobOutcome supervise(RankTable& ranks, const ProcessTree& tree, OutputForwarder& forwarder,
                     const SignalQueue& signals, GracePeriods grace) {
  return Supervisor(ranks, tree, forwarder, signals, grace).run();
}

}  // namespace isograd::cli

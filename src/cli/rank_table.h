#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "elastic/launch_log.h"

namespace isograd::cli {

/// How the supervisor starts ranks, and hears from a job that uses `ElasticTrainer`.
struct Launcher {
  /// `restart` is 0 at first, and counts the replacements after that.
  std::function<pid_t(int rank, int restart)> start;
  /// Whether there may have been an event since the last call.
  std::function<bool()> has_news;
  std::function<bool(elastic::LaunchEvent, const std::string& launch_id)> has_happened;
};

/// The ranks' processes, and what their ends mean for the job.
///
/// Any failure ends an ordinary job. In an elastic one, the failure of a member is forgiven if the
/// others go on without it, and the process may then be replaced.
class RankTable {
 public:
  struct Failure {
    int rank = 0;
    /// As `waitpid` gives it.
    int status = 0;
  };

  /// Starts the ranks. `announce` prints a line.
  RankTable(Launcher launcher, int ranks, int max_restarts,
            std::function<void(const std::string&)> announce);

  struct Running {
    pid_t pid = 0;
    int rank = 0;
  };
  [[nodiscard]] std::vector<Running> running() const;
  /// Does nothing for another process than a rank's.
  void note_end(pid_t pid, int status);
  /// Takes in the job's events, and replaces the processes that it has dropped.
  void update();

  /// Whether no process is left that the job needs, or one has failed that it cannot do without.
  [[nodiscard]] bool is_over() const;
  /// The first that has not been forgiven.
  [[nodiscard]] std::optional<Failure> failure() const;
  /// Kills the processes that have fallen silent, and the replacements that have not yet joined.
  void kill_outsiders() const;

 private:
  struct Process {
    pid_t pid = 0;
    int rank = 0;
    int restart = 0;
    bool has_joined = false;
    /// Whether the others go on without it, and whether that is because it did not answer.
    bool is_dropped = false;
    bool is_silent = false;
    /// Whether its loss has been dealt with.
    bool is_settled = false;
    std::optional<int> status;

    /// Whether the job waits for nothing of it.
    [[nodiscard]] bool is_outsider() const { return is_silent || (restart > 0 && !has_joined); }
    /// Whether its failure is the job's.
    [[nodiscard]] bool counts() const { return !is_dropped && !is_outsider(); }
  };

  void read_events();
  void replace(Process& process);

  const Launcher launcher_;
  const int max_restarts_;
  const std::function<void(const std::string&)> announce_;
  int restarts_ = 0;
  std::vector<Process> processes_;
  /// Indices of those that have failed, in the order of their ends.
  std::vector<std::size_t> failed_;
};

/// As in "was killed by SIGKILL" or "exited with status 1".
std::string describe_end(int status);

}  // namespace isograd::cli

#include "cli/rank_table.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>

#include "base/text.h"
#include "cli/process_tree.h"
#include "cli/signals.h"

namespace isograd::cli {
namespace {

/// With its descendants, since it may be a script that waits for the program.
void kill_family(pid_t root) {
  std::vector<pid_t> family;
  static_cast<void>(ProcessTree::topmost({root}, [&](pid_t pid) {
    family.push_back(pid);
    return false;
  }));
  for (const pid_t pid : family) {
    ::kill(pid, SIGKILL);
  }
}

}  // namespace

std::string describe_end(int status) {
  return WIFSIGNALED(status) ? text("was killed by ", signal_name(WTERMSIG(status)))
                             : text("exited with status ", WEXITSTATUS(status));
}

RankTable::RankTable(Launcher launcher, int ranks, int max_restarts,
                     std::function<void(const std::string&)> announce)
    : launcher_(std::move(launcher)), max_restarts_(max_restarts), announce_(std::move(announce)) {
  for (int rank = 0; rank < ranks; ++rank) {
    processes_.push_back({.pid = launcher_.start(rank, 0), .rank = rank});
  }
}

std::vector<RankTable::Running> RankTable::running() const {
  std::vector<Running> all;
  for (const Process& process : processes_) {
    if (!process.status) {
      all.push_back({process.pid, process.rank});
    }
  }
  return all;
}

void RankTable::note_end(pid_t pid, int status) {
  const auto found = std::ranges::find_if(
      processes_, [&](const Process& process) { return process.pid == pid && !process.status; });
  if (found == processes_.end()) {
    return;
  }
  found->status = status;
  if (status != 0) {
    failed_.push_back(found - processes_.begin());
  }
}

void RankTable::read_events() {
  if (!launcher_.has_news()) {
    return;
  }
  for (Process& process : processes_) {
    const auto has = [&](elastic::LaunchEvent event) {
      return launcher_.has_happened(
          event, elastic::launch_id_of(text(process.rank), text(process.restart)));
    };
    process.has_joined = process.has_joined || has(elastic::LaunchEvent::Joined);
    process.is_silent = process.is_silent || has(elastic::LaunchEvent::FellSilent);
    process.is_dropped = process.is_dropped || process.is_silent || has(elastic::LaunchEvent::Went);
  }
}

void RankTable::update() {
  read_events();
  // NOLINTNEXTLINE(modernize-loop-convert): `replace` appends.
  for (std::size_t index = 0; index < processes_.size(); ++index) {
    Process& process = processes_[index];
    // One that has left the job needs no replacement if it goes on to end well.
    const bool is_lost = process.status ? *process.status != 0 : process.is_silent;
    if (!process.counts() && is_lost && !std::exchange(process.is_settled, true)) {
      replace(process);
    }
  }
}

void RankTable::replace(Process& process) {
  const int rank = process.rank;
  const std::string event =
      text("rank ", rank, " ", process.status ? describe_end(*process.status) : "does not answer");
  if (restarts_ == max_restarts_ || is_over()) {
    announce_(event + ", and is not replaced.");
    return;
  }
  if (!process.status) {
    kill_family(process.pid);  // Its replacement needs its memory.
  }
  ++restarts_;
  announce_(text(event, ". Starting replacement ", restarts_, " of at most ", max_restarts_, "."));
  processes_.push_back(
      {.pid = launcher_.start(rank, restarts_), .rank = rank, .restart = restarts_});
}

bool RankTable::is_over() const {
  const auto is_needed = [](const Process& each) { return !each.status && !each.is_outsider(); };
  const auto is_fatal = [&](std::size_t index) {
    return processes_[index].counts() && !processes_[index].has_joined;
  };
  return std::ranges::none_of(processes_, is_needed) || std::ranges::any_of(failed_, is_fatal);
}

std::optional<RankTable::Failure> RankTable::failure() const {
  for (const std::size_t index : failed_) {
    if (const Process& process = processes_[index]; process.counts()) {
      return Failure{process.rank, *process.status};
    }
  }
  return std::nullopt;
}

void RankTable::kill_outsiders() const {
  for (const Process& process : processes_) {
    if (!process.status && process.is_outsider()) {
      kill_family(process.pid);
    }
  }
}

}  // namespace isograd::cli

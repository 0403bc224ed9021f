#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/supervisor.h"

namespace isograd::cli {

struct RunOptions {
  int ranks = 1;
  /// The program and its arguments. Not empty.
  std::vector<std::string> command;
  GracePeriods grace;
  /// For a program that uses `ElasticTrainer`.
  std::optional<int> min_ranks;
  int max_restarts = 0;
  /// The file for the ranks' timeline. Empty for none.
  std::string trace;
};

/// Runs a job on this host until none of its processes is left, and returns the exit status for
/// the shell. If a signal stopped the job, this process ends by that signal instead. Takes over
/// the process's signals and children, so call it once, from the main thread.
int run(const RunOptions& options);

}  // namespace isograd::cli

#pragma once

#include "base/deadline.h"
#include "cli/output_forwarder.h"
#include "cli/process_tree.h"
#include "cli/rank_table.h"
#include "cli/signals.h"

namespace isograd::cli {

/// A shell's status for a command that signal N has killed is this plus N.
inline constexpr int kSignalStatus = 128;

struct GracePeriods {
  /// How long processes get to end by themselves, and then again after SIGTERM.
  Milliseconds to_end{3000};
  /// How long a job that uses `should_stop` gets after SIGTERM.
  Milliseconds to_save{30'000};
};

struct JobOutcome {
  /// The exit status of the first rank to fail, or 128 + N if signal N killed it. 0 if none failed.
  int status = 0;
  /// The signal to the launcher that stopped the job, or 0.
  int stop_signal = 0;
};

/// Forwards output until no process of `tree` is left and all is written.
///
/// The job winds down when `ranks` says that it is over, or when a stop signal arrives,
/// which is passed on. Processes that remain after a grace period get SIGTERM, and after another
/// SIGKILL. A second Ctrl-C kills at once. SIGUSR1 and SIGUSR2 are only passed on.
JobOutcome supervise(RankTable& ranks, const ProcessTree& tree, OutputForwarder& forwarder,
                     const SignalQueue& signals, GracePeriods grace);

}  // namespace isograd::cli

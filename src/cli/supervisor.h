#pragma once

#include <sys/types.h>

#include <span>

#include "base/deadline.h"
#include "cli/output_forwarder.h"
#include "cli/process_tree.h"
#include "cli/signals.h"

namespace isograd::cli {

struct JobOutcome {
  /// The exit status of the first rank to fail, or 128 + N if signal N killed it. 0 if none failed.
  int status = 0;
  /// The signal to the launcher that stopped the job, or 0.
  int stop_signal = 0;
};

/// Forwards output until no process of `tree` is left and all is written. `ranks` holds each rank's
/// process.
///
/// The job winds down when a rank fails, when all ranks have ended, or when a stop signal arrives,
/// which is passed on. Processes that remain after `grace` get SIGTERM, and after `grace` again
/// SIGKILL. A second Ctrl-C kills at once.
JobOutcome supervise(std::span<const pid_t> ranks, const ProcessTree& tree,
                     OutputForwarder& forwarder, const SignalQueue& signals, Milliseconds grace);

}  // namespace isograd::cli

#pragma once

// The launcher is two processes, so that either can end the job if the other is killed. The one
// that the user has started is the guardian. Its child is the supervisor, which starts the ranks.

#include <functional>

#include "cli/supervisor.h"

namespace isograd::cli {

/// Forks, and returns in both processes. The child runs `supervise_job`, and gets
/// `kOrphanedSignal` if the parent dies. The parent passes signals on to the child, kills what that
/// has left running, and returns the same outcome.
JobOutcome run_guarded(const std::function<JobOutcome()>& supervise_job);

}  // namespace isograd::cli

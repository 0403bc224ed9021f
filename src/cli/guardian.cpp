#include "cli/guardian.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstring>
#include <iostream>
#include <thread>
#include <tuple>

#include "base/text.h"

namespace isograd::cli {
namespace {

constexpr Milliseconds kGiveUpSweeping{5000};
constexpr const char* kSupervisorName = "rank-supervisor";

/// Returns the supervisor's status.
int relay_signals(pid_t supervisor) {
  const SignalQueue signals;
  int status = 0;
  while (::waitpid(supervisor, &status, WNOHANG) == 0) {
    pollfd queue{.fd = signals.descriptor(), .events = POLLIN};
    ::poll(&queue, 1, -1);
    while (const std::optional<Signal> signal = signals.pop()) {
      // A key at the terminal has signalled the supervisor too.
      if (signal->number != SIGCHLD && !signal->from_keyboard) {
        ::kill(supervisor, signal->number);
      }
    }
  }
  return status;
}

/// Repeats, to catch processes that were forked meanwhile.
void kill_all(const ProcessTree& tree) {
  for (const Deadline deadline(kGiveUpSweeping); !tree.members().empty() && !deadline.passed();) {
    tree.send(SIGKILL);
    std::this_thread::sleep_for(Milliseconds(10));
    while (::waitpid(-1, nullptr, WNOHANG) > 0) {
    }
  }
}

}  // namespace

JobOutcome run_guarded(const std::function<JobOutcome()>& supervise_job) {
  // If the caller ignores it, the kernel would drop the supervisor's status.
  std::ignore = std::signal(SIGCHLD, SIG_DFL);
  const ProcessTree tree;
  const pid_t guardian = ::getpid();
  const pid_t supervisor = ::fork();
  if (supervisor < 0) {
    throw_system_error("start a process");
  }
  if (supervisor == 0) {
    // With a name of its own, it survives `pkill -KILL isograd`, with or without `-f`.
    ::prctl(PR_SET_NAME, kSupervisorName);
    std::string name = kSupervisorName;
    name.resize(std::strlen(program_invocation_name));
    name.copy(program_invocation_name, name.size());
    ::prctl(PR_SET_PDEATHSIG, kOrphanedSignal);
    return ::getppid() == guardian ? supervise_job() : JobOutcome{.status = 1};
  }

  const int status = relay_signals(supervisor);
  kill_all(tree);
  if (WIFEXITED(status)) {
    return {.status = WEXITSTATUS(status)};
  }
  const int signal = WTERMSIG(status);
  if (!is_stop_signal(signal)) {
    std::cerr << text("isograd: the ranks' supervisor was killed by ", signal_name(signal), ".\n");
  }
  return {.status = kSignalStatus + signal, .stop_signal = is_stop_signal(signal) ? signal : 0};
}

}  // namespace isograd::cli

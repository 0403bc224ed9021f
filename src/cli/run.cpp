#include "cli/run.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <tuple>

#include "base/cores.h"
#include "base/descriptor.h"
#include "base/network.h"
#include "base/text.h"
#include "cli/guardian.h"
#include "cli/output_forwarder.h"
#include "cli/process_tree.h"
#include "cli/program.h"
#include "cli/signals.h"
#include "cli/spawn.h"
#include "cli/supervisor.h"
#include "job/store.h"
#include "trace/timeline.h"

namespace isograd::cli {
namespace {

/// Bounds only the launcher's connection to its own store. Ranks bring their own limits.
constexpr std::chrono::minutes kStoreTimeout{1};

Descriptor open_null(int flags) {
  Descriptor null(::open("/dev/null", O_RDWR | flags));
  if (!null) {
    throw_system_error("open /dev/null");
  }
  return null;
}

/// If the caller closed a standard stream, the next descriptor would take its place.
void fill_standard_streams() {
  Descriptor null = open_null(0);
  while (null.get() <= STDERR_FILENO) {
    std::ignore = null.release();
    null = open_null(0);
  }
}

/// The variables are those of torchrun, whose agent also serves the store.
Environment rank_environment(int rank, int restart, const RunOptions& options, std::uint16_t port,
                             const std::string& secret) {
  const int ranks = options.ranks;
  Environment variables = current_environment();
  if (!options.trace.empty()) {
    variables["ISOGRAD_TRACE"] = std::filesystem::absolute(options.trace);
  }
  variables["RANK"] = variables["LOCAL_RANK"] = std::to_string(rank);
  variables["WORLD_SIZE"] = variables["LOCAL_WORLD_SIZE"] = std::to_string(ranks);
  variables["MASTER_ADDR"] = kLoopback;
  variables["MASTER_PORT"] = std::to_string(port);
  variables["TORCHELASTIC_USE_AGENT_STORE"] = "True";
  variables["TORCHELASTIC_RESTART_COUNT"] = std::to_string(restart);
  if (options.min_ranks) {
    variables["ISOGRAD_MIN_RANKS"] = std::to_string(*options.min_ranks);
  }
  variables.try_emplace("ISOGRAD_SECRET", secret);
  variables.try_emplace("PYTHONUNBUFFERED", "1");
  // These libraries would otherwise listen on the host's outer address.
  variables.try_emplace("GLOO_SOCKET_IFNAME", "lo");
  variables.try_emplace("NCCL_SOCKET_IFNAME", "lo");
  variables.try_emplace("OMP_NUM_THREADS", std::to_string(std::max(1, usable_cores() / ranks)));
  return variables;
}

JobOutcome launch(const RunOptions& options) {
  const Program program = find_program(options.command);
  if (!options.trace.empty()) {
    // Opening the file here reports a bad name once, not on every rank. It also empties the file,
    // so that an old timeline is not mistaken for that of a job which records none.
    const trace::Timeline emptied(options.trace, trace::Timeline::Opening::AfreshIfUnused);
  }
  const Descriptor null = open_null(O_CLOEXEC);
  const ServedStore served = serve_store(kLoopback, 0, kStoreTimeout);
  const std::string secret = random_token();
  const SignalQueue signals;
  OutputForwarder forwarder;
  const ProcessTree tree;

  std::int64_t events = 0;
  Launcher launcher{
      .start =
          [&](int rank, int restart) {
            const RankOutput output = forwarder.connect(rank);
            return spawn(program, rank_environment(rank, restart, options, served.port, secret),
                         {.in = rank == 0 ? STDIN_FILENO : null.get(),
                          .out = output.out.get(),
                          .err = output.err ? output.err.get() : output.out.get()});
          },
      .has_news =
          [&] {
            const std::int64_t now = served.store->add(elastic::kLaunchEventsKey, 0);
            return std::exchange(events, now) != now;
          },
      .has_happened =
          [&](elastic::LaunchEvent event, const std::string& id) {
            return served.store->check({key_of(event, id)});
          }};
  RankTable ranks(std::move(launcher), options.ranks, options.max_restarts,
                  [&](const std::string& line) { forwarder.announce(line); });
  return supervise(ranks, tree, forwarder, signals, options.grace);
}

}  // namespace

int run(const RunOptions& options) {
  fill_standard_streams();
  const JobOutcome outcome = run_guarded([&] { return launch(options); });
  if (outcome.stop_signal != 0 && outcome.stop_signal != SIGQUIT) {
    // A shell leaves its script or loop only if the signal killed the command. SIGQUIT would also
    // dump a core, which could overwrite that of a rank.
    std::raise(outcome.stop_signal);
  }
  return outcome.status;
}

}  // namespace isograd::cli

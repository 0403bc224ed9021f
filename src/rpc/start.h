#pragma once

// Starts and finds the agent. A process has at most one at a time.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "rpc/agent.h"

namespace isograd::rpc {

/// Throws a `UsageError` unless RPC is running.
std::shared_ptr<Agent> current_agent();
/// Throws a `UsageError` if RPC is running or starting. Python checks this first, because its
/// `init_rpc` would otherwise wait for the other workers before it reports the mistake.
void check_not_started();

/// The steps of `init_rpc`: open the sockets, exchange names and addresses, make the agent and its
/// service, agree that all workers have got that far, and accept calls.
enum class StartupPhase : std::uint8_t { Listen, Exchange, MakeServices, Agree, Serve };

/// Lets tests delay or break the start-up.
struct StartTest {
  /// Runs before each phase.
  std::function<void(StartupPhase)> before;
  /// Serves right after the exchange and skips the agreement, so that a test can show that it would
  /// notice the resulting race.
  bool serves_early = false;
};

/// As `init_rpc`.
void start_agent(const std::string& name, const std::shared_ptr<Communicator>& comm,
                 const Options& options, const StartTest& test = {});

}  // namespace isograd::rpc

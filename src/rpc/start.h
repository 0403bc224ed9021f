#pragma once

// The process's one agent.

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "rpc/agent.h"

namespace isograd::rpc {

/// Throws a `UsageError` unless RPC is running.
std::shared_ptr<Agent> current_agent();
/// Throws a `UsageError` if RPC is running or starting. For a caller that would otherwise wait for
/// other workers before it hears of that.
void check_not_started();

/// The steps of `init_rpc`.
enum class StartupPhase : std::uint8_t { Listen, Exchange, MakeServices, Agree, Serve };

struct StartTest {
  /// Runs before each phase.
  std::function<void(StartupPhase)> before;
  /// Serves from the introduction on and skips the agreement, so that a test can show that it would
  /// notice.
  bool serves_early = false;
};

/// As `init_rpc`.
void start_agent(const std::string& name, const std::shared_ptr<Communicator>& comm,
                 const Options& options, const StartTest& test = {});

}  // namespace isograd::rpc

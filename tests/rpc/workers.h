#pragma once

#include <isograd/dist_autograd.h>
#include <isograd/rpc.h>

#include <chrono>
#include <functional>
#include <string>

#include "support/ranks.h"

namespace isograd::testing {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

/// "w0", "w1" and so on.
std::string name_of(int rank);

/// Registers "echo", "add", "scale" (a tensor by a number), "sleep" (for milliseconds), "die" and
/// "count_live", which counts the worker's references and contexts.
void register_basics();

struct Workers {
  Ranks ranks;
  rpc::Options options;
  /// Registers the test's own functions.
  std::function<void()> prepare;
};

/// Runs `body` on each rank between `init_rpc` and a graceful `shutdown`.
void run_workers(const Workers& workers, const std::function<void(const Group&)>& body);
/// The same, with the ranks other than 0 only serving.
void run_caller(const Workers& workers, const std::function<void()>& body);

/// Waits for `condition` for much longer than it should ever take.
[[nodiscard]] bool eventually(const std::function<bool()>& condition);
/// Waits until these workers have no reference and no context. Returns false if they never do.
[[nodiscard]] bool become_empty(const std::vector<int>& workers);

}  // namespace isograd::testing

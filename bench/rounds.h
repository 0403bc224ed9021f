#pragma once

#include <isograd/group.h>

#include <chrono>
#include <functional>
#include <string>
#include <vector>

namespace bench {

/// One way to do the job under test. Contenders that share a name are one library with different
/// settings, and the report keeps the fastest of them.
struct Contender {
  std::string name;
  std::string settings;
  /// Does the job once. Every rank calls it equally often.
  std::function<void()> call;
};

/// What to measure, and for how long.
struct Plan {
  /// Reads the arguments `ROUNDS TURN_MILLISECONDS CASE...`.
  explicit Plan(const std::vector<std::string>& arguments);

  int rounds;
  /// In each round, a contender is called for about this long, and at least once.
  std::chrono::milliseconds turn;
  std::vector<std::string> cases;
};

/// Rank 0 prints the versions and the transport in use, as one line of JSON.
void print_setup(const isograd::Group& world);

/// Collective. Times the contenders in interleaved rounds, so that a drift in the machine's speed
/// hits all alike. For each, rank 0 prints a line of JSON with the slowest rank's seconds per call
/// in every round.
void compete(const std::string& case_name, const std::vector<Contender>& contenders,
             const Plan& plan, const isograd::Group& world);

}  // namespace bench

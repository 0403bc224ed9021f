#include "rounds.h"

#include <mpi.h>
#include <torch/version.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <numeric>
#include <random>
#include <stdexcept>
#include <thread>

namespace bench {
namespace {

using Seconds = std::chrono::duration<double>;

/// Long enough for the last contender's threads to stop spinning and go to sleep.
constexpr std::chrono::milliseconds kPause{2};
/// The first calls pay for lazy allocation and for building buckets.
constexpr int kFirstCalls = 3;

void repeat(const Contender& contender, std::int64_t calls) {
  for (std::int64_t call = 0; call < calls; ++call) {
    contender.call();
  }
}

/// Returns the slowest rank's time, on all ranks.
Seconds time_calls(const Contender& contender, std::int64_t calls) {
  MPI_Barrier(MPI_COMM_WORLD);
  const auto start = std::chrono::steady_clock::now();
  repeat(contender, calls);
  double seconds = Seconds(std::chrono::steady_clock::now() - start).count();
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return Seconds(seconds);
}

/// Warms a contender up, and returns the number of its calls that fill a turn.
std::int64_t calibrate(const Contender& contender, Seconds turn) {
  repeat(contender, kFirstCalls);
  for (std::int64_t calls = 1;; calls *= 2) {
    const Seconds elapsed = time_calls(contender, calls);
    if (elapsed >= turn / 2) {
      return std::max<std::int64_t>(1, std::llround(turn / elapsed * static_cast<double>(calls)));
    }
  }
}

Seconds take_turn(const Contender& contender, std::int64_t calls) {
  std::this_thread::sleep_for(kPause);
  repeat(contender, calls / 4);  // Wins the caches back from the last contender.
  return time_calls(contender, calls) / calls;
}

void print_line(const nlohmann::json& record, const isograd::Group& world) {
  if (world.rank() == 0) {
    std::cout << record << '\n' << std::flush;
  }
}

}  // namespace

Plan::Plan(const std::vector<std::string>& arguments) {
  if (arguments.size() < 3) {
    throw std::invalid_argument("Expected ROUNDS TURN_MILLISECONDS CASE..., as run.py passes.");
  }
  rounds = std::stoi(arguments[0]);
  turn = std::chrono::milliseconds(std::stoi(arguments[1]));
  cases.assign(arguments.begin() + 2, arguments.end());
}

void print_setup(const isograd::Group& world) {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> banner{};
  int length = 0;
  MPI_Get_library_version(banner.data(), &length);
  const std::string mpi = banner.data();
  print_line({{"setup",
               {{"torch", TORCH_VERSION},
                {"MPI", mpi.substr(0, mpi.find_first_of(",\n"))},
                {"transport", world.transport()}}}},
             world);
}

void compete(const std::string& case_name, const std::vector<Contender>& contenders,
             const Plan& plan, const isograd::Group& world) {
  std::vector<std::int64_t> calls;
  calls.reserve(contenders.size());
  for (const Contender& contender : contenders) {
    calls.push_back(calibrate(contender, plan.turn));
  }

  std::vector<std::vector<double>> seconds(contenders.size());
  std::vector<std::size_t> order(contenders.size());
  std::iota(order.begin(), order.end(), 0);
  std::mt19937 same_on_all_ranks;  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < plan.rounds; ++round) {
    // In a fixed order, each contender would always inherit the same one's caches and heap.
    std::ranges::shuffle(order, same_on_all_ranks);
    for (const std::size_t i : order) {
      seconds[i].push_back(take_turn(contenders[i], calls[i]).count());
    }
  }

  for (std::size_t i = 0; i < contenders.size(); ++i) {
    print_line({{"case", case_name},
                {"contender", contenders[i].name},
                {"settings", contenders[i].settings},
                {"seconds", seconds[i]}},
               world);
  }
}

}  // namespace bench

#pragma once

#include <chrono>
#include <cstdint>

namespace gpt {

/// Shows how training goes on standard output: as a bar on a terminal, and otherwise as a line for
/// the first step and for each tenth of the run.
class Progress {
 public:
  /// Starts the clock, with `done` of the steps behind it.
  Progress(int done, int steps, std::int64_t tokens_per_step);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  /// Ends the bar's line, also when an error cuts training short.
  ~Progress();

  /// Records one more step. The loss shown is the mean since it was last shown.
  void advance(double loss);

 private:
  using Clock = std::chrono::steady_clock;

  [[nodiscard]] bool due() const;
  void show() const;

  int steps_;
  std::int64_t tokens_per_step_;
  bool terminal_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_at_;
  int first_step_;
  int step_ = first_step_;
  int shown_step_ = first_step_;
  double loss_sum_ = 0;
};

}  // namespace gpt

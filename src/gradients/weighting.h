#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "gradients/step_summary.h"

namespace isograd {

/// What a sum of gradients is divided by when samples are not counted.
enum class Mean : std::uint8_t { OverContributingRanks, OverAllRanks, None };

/// Works out a step's divisor from its reduced summary. It can be copied to another thread.
struct Divisor {
  int ranks = 1;
  Mean mean = Mean::OverContributingRanks;
  /// The samples behind the gradients that earlier steps have left.
  std::int64_t carried_samples = 0;

  [[nodiscard]] std::int64_t samples(const StepSummary& summary) const;
  [[nodiscard]] double of(const StepSummary& summary) const;
};

/// For `count_samples`: keeps the number of samples behind the gradients since they were last
/// cleared. The user clears them without telling the reducer, so this has to notice that itself.
class Weighting {
 public:
  void set_ranks(int ranks) { divisor_.ranks = ranks; }
  void set_mean(Mean mean) { divisor_.mean = mean; }
  [[nodiscard]] Divisor divisor() const { return divisor_; }

  /// The number of samples in the next pass.
  void declare(std::int64_t count) { declared_ = count; }
  /// Call before a pass adds to any gradient. Returns whether it has turned the gradients of an
  /// earlier counted step back into this rank's part of their sum, to be divided anew.
  bool begin_pass(std::span<const at::Tensor> parameters);
  void summarize(StepSummary& summary) const;
  /// Call after each pass, with the result if the pass has ended a step.
  void end_pass(std::span<const at::Tensor> parameters, const StepSummary* result);
  /// Call when the gradients have been cleared.
  void reset();

 private:
  /// A gradient as the last pass left it.
  struct SeenGradient {
    std::size_t parameter;
    std::int64_t version;
  };

  [[nodiscard]] bool were_cleared(std::span<const at::Tensor> parameters) const;

  Divisor divisor_;
  std::optional<std::int64_t> declared_;
  std::int64_t samples_ = 0;
  bool counted_ = false;
  bool uncounted_ = false;
  bool carrying_ = false;
  /// Whether the gradients come from a commit with counts, even if those added up to zero.
  bool commit_was_counted_ = false;
  std::vector<SeenGradient> seen_;
  /// A CPU gradient that was not all zero. It reveals clearing that bumps no version, as by
  /// `.data`.
  std::optional<std::size_t> nonzero_;
};

}  // namespace isograd

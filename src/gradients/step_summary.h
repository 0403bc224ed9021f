#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "comm/communicator.h"

namespace isograd {

/// What can be true of a rank in a step.
enum class RankFlag : std::uint8_t {
  Aborted,
  /// It has not run out of batches.
  Running,
  /// It has run a backward pass in this step.
  Contributing,
  ModelChanged,
  /// It cannot launch buckets on its device before the commit.
  LaunchesLate,
  /// It has run a pass with `count_samples`, or one without.
  Counted,
  Uncounted,
  Last = Uncounted,
};

/// What can be true of a parameter's gradient on a rank.
enum class GradientFlag : std::uint8_t {
  /// A pass of this step has added to it.
  Used,
  Dense,
  /// Some of it came too late for an early bucket.
  Late,
  /// The last pass did not reach the parameter exactly once.
  Irregular,
  Last = Irregular,
};

/// A number that is summed over the ranks.
enum class StepTotal : std::uint8_t {
  Samples,
  /// How many ranks still have the gradients of an earlier counted step.
  Carried,
  BufferFingerprint,
  /// For the drift check: the number of checksums, their sum, and the sum of their squares.
  Checksums,
  ChecksumSum,
  ChecksumSquares,
  Last = ChecksumSquares,
};

/// What the ranks tell each other about a step, like DDP's map of used parameters. Each rank fills
/// in its own, and one sum of integers turns that into a result which is the same on all ranks.
class StepSummary {
 public:
  StepSummary(const GroupInfo& info, std::size_t parameters);
  /// It cannot be copied, since the copies would share the tensor that `all_reduce` changes.
  StepSummary(StepSummary&&) = default;
  StepSummary& operator=(StepSummary&&) = default;

  void set(RankFlag flag, bool value = true);
  void set(std::size_t parameter, GradientFlag flag, bool value = true);
  void set(StepTotal total, std::int64_t value);

  /// Collective. Call it once.
  void all_reduce(const CallScope& scope);

  /// The communicator's ranks that set `flag`.
  [[nodiscard]] std::vector<int> ranks(RankFlag flag) const;
  [[nodiscard]] bool any(RankFlag flag) const { return !ranks(flag).empty(); }
  [[nodiscard]] bool any(std::size_t parameter, GradientFlag flag) const;
  [[nodiscard]] std::int64_t total(StepTotal total) const;
  /// Whether the parameter's gradient is reduced in a bucket. A sparse one is reduced by itself.
  [[nodiscard]] bool needs_bucket(std::size_t parameter) const {
    return any(parameter, GradientFlag::Used) && any(parameter, GradientFlag::Dense);
  }

 private:
  [[nodiscard]] std::uint64_t& word_of(RankFlag flag, int rank) const;
  [[nodiscard]] std::uint64_t& word_of(std::size_t parameter) const;

  int rank_;
  int size_;
  std::size_t words_per_flag_;
  /// The totals, a bit for each rank and `RankFlag`, and a 16-bit counter for each parameter and
  /// `GradientFlag`.
  at::Tensor tensor_;
  std::uint64_t* words_;
};

}  // namespace isograd

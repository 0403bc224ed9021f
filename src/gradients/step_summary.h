#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <vector>

#include "comm/communicator.h"

namespace isograd {

/// What the ranks tell each other about a step. Each fills in its own, and one sum of integers
/// turns that into the result, which is the same on all.
class StepSummary {
 public:
  /// What can be true of a rank.
  enum class Claim : std::uint8_t {
    Aborted,
    /// It has not run out of batches.
    Running,
    /// It has run a backward pass in this step.
    Contributing,
    ModelChanged,
    Counted,
    Uncounted,
  };
  /// What a rank can say of a parameter.
  enum class Mark : std::uint8_t {
    /// It has a gradient, to which a pass of this step added.
    Used,
    /// It has a dense gradient.
    Dense,
    /// Some of the gradient came after its bucket had left.
    Late,
    /// The last pass did not add to it exactly once.
    Irregular,
  };
  enum class Total : std::uint8_t {
    Samples,
    Carried,
    BufferFingerprint,
    /// How many ranks have a checksum of some weights, its sum, and the sum of its squares.
    Checksums,
    ChecksumSum,
    ChecksumSquares,
  };

  StepSummary(const GroupInfo& info, std::size_t parameters);

  /// The same ballot, with `parameter` as its first.
  [[nodiscard]] StepSummary from(std::size_t parameter) const;

  void claim(Claim claim);
  void mark(std::size_t parameter, Mark mark);
  void set(Total total, std::int64_t value);

  /// Collective.
  void count(const CallScope& scope) const;

  /// The communicator's ranks that made `claim`.
  [[nodiscard]] std::vector<int> ranks(Claim claim) const;
  [[nodiscard]] bool any(Claim claim) const { return !ranks(claim).empty(); }
  [[nodiscard]] bool any(std::size_t parameter, Mark mark) const;
  [[nodiscard]] std::int64_t total(Total total) const;

 private:
  [[nodiscard]] std::uint64_t& claim_word(Claim claim, int rank) const;
  [[nodiscard]] std::uint64_t& mark_word(std::size_t parameter) const;

  int rank_;
  int size_;
  std::size_t words_per_claim_;
  std::size_t first_parameter_ = 0;
  /// The totals, one bit per rank for each claim, and a 16-bit counter per parameter and mark.
  at::Tensor tensor_;
  std::uint64_t* words_;
};

}  // namespace isograd

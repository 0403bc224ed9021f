#pragma once

#include <torch/torch.h>

#include <cstdint>
#include <string>

#include "options.h"

namespace gpt {

/// Two [sequences, context] tensors of byte values. Each target is the byte after its input.
struct Batch {
  torch::Tensor inputs;
  torch::Tensor targets;
};

/// Cuts sequences out of a text at pseudo-random places.
///
/// A sequence depends only on the seed, the step and its index in the global batch. So any rank can
/// recompute any other's batch, and a run sees the same data on any number of ranks.
class Batches {
 public:
  /// Throws if the text is too short for one sequence.
  Batches(std::string text, const Options& options);

  /// The part of `step`'s global batch that falls to `rank`. Parts differ by at most one sequence.
  [[nodiscard]] Batch share(int step, int rank, int ranks) const;

  [[nodiscard]] std::int64_t tokens_per_step() const { return sequences_ * context_; }
  [[nodiscard]] std::int64_t text_bytes() const { return std::ssize(text_); }

 private:
  [[nodiscard]] std::int64_t start_of(int step, std::int64_t index) const;

  std::string text_;
  std::int64_t sequences_;
  std::int64_t context_;
  std::uint32_t seed_;
};

}  // namespace gpt

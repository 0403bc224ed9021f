#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "comm/split.h"

namespace isograd {

/// A slice that starts at a multiple of this starts on a cache line, and vector kernels round it as
/// they would the whole tensor.
inline constexpr std::int64_t kVectorElements = 64;

/// The first of the `width` neighbouring ranks whose loads add up to the least.
int idlest(const std::vector<std::int64_t>& loads, int width);

/// Divides tensors among ranks, so that each gets about as many elements. The splits depend only on
/// the calls.
class Dealer {
 public:
  enum class Cut : std::uint8_t { Slices, WholeTensors };
  /// Each kind is balanced by itself, because only trainable tensors bring work and state.
  enum class Use : std::uint8_t { Trainable, Frozen };

  /// No slice is shorter but a tensor's last, because each costs some time whatever its size.
  static constexpr std::int64_t kShortestShare = 4096;

  Dealer(int ranks, Cut cut);

  Split deal(std::int64_t count, Use use = Use::Trainable);

 private:
  Cut cut_;
  /// Elements by use and rank.
  std::array<std::vector<std::int64_t>, 2> loads_;
};

}  // namespace isograd

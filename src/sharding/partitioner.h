#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "comm/shard_spec.h"

namespace isograd {

/// A slice that starts at a multiple of this starts on a cache line, and vector kernels round it as
/// they would the whole tensor.
inline constexpr std::int64_t kVectorElements = 64;

/// The first of the `width` neighbouring ranks whose loads add up to the least.
int least_loaded(const std::vector<std::int64_t>& loads, int width);

/// Divides tensors among ranks, so that each gets about as many elements. The result depends only
/// on the arguments of the calls so far, so ranks that make the same calls agree.
class Partitioner {
 public:
  enum class Cut : std::uint8_t { Slices, WholeTensors };
  /// Each kind is balanced by itself, because only trainable tensors bring work and state.
  enum class Use : std::uint8_t { Trainable, Frozen };

  /// Only a tensor's last range may be shorter, because each range costs time whatever its size.
  static constexpr std::int64_t kMinShardSize = 4096;

  Partitioner(int ranks, Cut cut);

  ShardSpec assign(std::int64_t count, Use use = Use::Trainable);

 private:
  Cut cut_;
  /// Elements by use and rank.
  std::array<std::vector<std::int64_t>, 2> loads_;
};

}  // namespace isograd

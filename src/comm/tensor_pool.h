#pragma once

// Puts CPU tensors where the other ranks of the host can read them, so that a collective needs no
// staging copy. A tensor that gets no such place works all the same, and gives the same bits.

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstddef>
#include <optional>

#include "comm/shm/arena.h"

namespace isograd {

class Communicator;

/// Shared memory for tensors that are made and dropped in every step. It keeps the pages that it
/// has used, so new tensors cause no page faults. Local and thread-safe.
///
/// It gives no memory unless `comm` reads tensors in place, ISOGRAD_POOL is 1, and the program uses
/// LibTorch's default allocator.
class TensorPool {
 public:
  /// Copying a smaller tensor costs less than finding it.
  static constexpr std::size_t kSmallest = std::size_t{64} << 10;

  TensorPool(const Communicator& comm, std::size_t capacity);

  [[nodiscard]] bool is_enabled() const { return arena_.has_value(); }
  /// For an `AllocationHook`. Null if there is no room.
  [[nodiscard]] void* allocate(std::size_t bytes) const;
  /// As `at::empty`, to which it leaves the tensors that it has no place for.
  [[nodiscard]] at::Tensor empty(at::IntArrayRef sizes, const at::TensorOptions& options) const;

 private:
  std::optional<Arena> arena_;
};

/// A parameter that is larger than this is outsize, as a language model's embedding often is.
/// Memory for one would lie idle for most of a step, and the step's peak comes while it is in use.
constexpr std::size_t outsize_threshold(std::size_t model_bytes) {
  return std::max(std::size_t{48} << 20, model_bytes / 8);
}

/// Whether the tensor's storage is a block of a pool.
bool is_pooled(const at::Tensor& tensor);

/// Local. Moves a contiguous tensor's memory, apart from its ends, to where the ranks of `comm` can
/// read it. Its address stays the same, so every pointer to it remains valid. No other thread may
/// write to it meanwhile. Does nothing where a pool would give no memory.
void share_in_place(const Communicator& comm, const at::Tensor& tensor);

}  // namespace isograd

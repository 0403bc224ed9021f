#pragma once

// The shared memory in which tensors live. Unlike the rest of a heap, it behaves as private memory
// does at a fork: the child gets the values of that moment, and cannot change the parent's.
//
// Everything here is thread-safe, and gives a forked child no new memory.

#include <cstddef>
#include <memory>

#include "comm/shm/heap.h"

namespace isograd {

/// A range of a heap from which blocks are allocated. It takes pages as it needs them, and keeps
/// them until `release_idle_pages`, or until both it and all of its blocks are gone.
class Arena {
 public:
  /// If the heap has no room for `capacity` bytes, every allocation fails.
  Arena(std::shared_ptr<Heap> heap, std::size_t capacity);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  /// The part of the capacity that a block takes.
  static std::size_t footprint(std::size_t bytes);
  /// Null if there is no room or no memory. The block starts on a cache line.
  [[nodiscard]] void* allocate(std::size_t bytes) const;

 private:
  std::byte* base_ = nullptr;
};

/// Gives back the pages of all arenas that no block uses now.
void release_idle_pages();

/// Whether `data` is a block of an arena.
bool is_arena_block(void* data);

/// Has `heap` overlay the whole pages of a range, which lies in the private `allocation`. Does
/// nothing if there is no memory, or if the allocation has an overlay already.
void overlay_allocation(const std::shared_ptr<Heap>& heap, void* allocation, void* data,
                        std::size_t bytes);

/// Frees a block of an arena, and returns true. For any other allocation it removes the overlay, if
/// there is one, and returns false: the caller then frees it.
bool release_shared(void* allocation) noexcept;

/// A fork copies this memory, and the parent keeps the copy so that the children of several forks
/// in a row can share it. This drops it. Call it when the tensors are about to change.
void drop_fork_copies();

}  // namespace isograd

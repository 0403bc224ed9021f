#pragma once

// A wrapper around LibTorch's default CPU allocator, through which tensors can get other memory.
// Such a tensor is an ordinary one in every way: it can be resized, and the profiler sees it.

#include <c10/core/Storage.h>

#include <cstddef>

namespace isograd {

/// Sees an allocation before the default allocator would free it. Returns true to prevent that.
using ReleaseHook = bool (*)(void* data);
/// Returns memory for an allocation, or null to leave it to the default allocator.
using AllocationHook = void* (*)(std::size_t bytes);

/// Installs the wrapper, for good and always with the same hook. Returns false, and does nothing,
/// while the program has an allocator of its own.
bool wrap_cpu_allocator(ReleaseHook release);
void set_allocation_hook(AllocationHook allocate);

// These need the wrapper.

/// A storage on memory that the release hook will free.
c10::Storage cpu_storage_on(void* data, std::size_t bytes);
/// Has the release hook see the memory of `storage` too. Returns false, and does nothing, unless
/// that memory is from the default allocator or the wrapper.
bool watch_release(const c10::Storage& storage);

}  // namespace isograd

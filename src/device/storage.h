#pragma once

// Storages that are parts of a larger one, each with a use count of its own.

#include <c10/core/Storage.h>

namespace isograd {

/// Keeps `whole` alive.
c10::Storage part_of(const c10::Storage& whole, void* address, std::size_t bytes);
bool is_part(const c10::Storage& storage);
/// The storage that the allocator knows, which is `storage` itself unless it is a part.
c10::Storage whole_of(const c10::Storage& storage);

}  // namespace isograd

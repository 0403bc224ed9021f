#include "comm/shm/arena.h"

#include <isograd/error.h>
#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace isograd {
namespace {

constexpr std::size_t kLine = 64;
/// Between blocks. Without it, the same elements of tensors whose sizes are powers of two would
/// compete for the same sets of the cache.
constexpr std::size_t kGap = 3 * kLine;

/// Tells AddressSanitizer which parts of an arena are blocks.
void set_usable([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes,
                [[maybe_unused]] bool usable) {
#ifdef __SANITIZE_ADDRESS__
  (usable ? __asan_unpoison_memory_region : __asan_poison_memory_region)(data, bytes);
#endif
}

/// An arena or an overlay.
struct Region {
  std::shared_ptr<Heap> heap;
  /// The pages that are in the heap.
  std::byte* pages = nullptr;
  std::size_t bytes = 0;
  /// In a forked child, whose pages are then private.
  bool is_inherited = false;
  /// What the next child gets in their place.
  Mapping copy;

  // The rest is for an arena.
  Mapping range;
  std::optional<FreeRanges> unused;
  std::unordered_map<void*, std::size_t> blocks;
  bool is_closed = false;
  /// Whether some of its pages have been given back.
  bool has_holes = false;

  [[nodiscard]] bool shares_tensors() const { return !is_inherited && (!range || !blocks.empty()); }

  void mark_blocks() const {
    set_usable(pages, range ? bytes : 0, false);
    for (const auto& [block, size] : blocks) {
      set_usable(block, size, true);
    }
  }

  /// Writes only the pages that differ, since earlier children share the others.
  void update_copy() {
    set_usable(pages, bytes, true);
    if (copy.extent().bytes != bytes) {
      copy = Mapping(bytes);
    }
    for (std::size_t page = page_bytes(), start = 0; start < bytes; start += page) {
      if (std::memcmp(copy.data() + start, pages + start, page) != 0) {
        std::memcpy(copy.data() + start, pages + start, page);
      }
    }
    mark_blocks();
  }

  /// If memory was too short for a copy, the child can still read the parent's pages.
  void make_private() {
    ::mprotect(pages, bytes, PROT_READ);
    try {
      if (copy) {
        std::exchange(copy, {}).replace(pages);
      }
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  }
};

struct Regions {
  /// By the arena's base, or by the allocation that has the overlay.
  using Map = std::map<const std::byte*, Region>;

  /// The arena that `data` lies in, or the overlay of the allocation `data`.
  Map::iterator find(const void* data) {
    const auto* address = static_cast<const std::byte*>(data);
    const auto after = all.upper_bound(address);
    if (after == all.begin()) {
      return all.end();
    }
    const auto& [start, region] = *std::prev(after);
    const bool matches = address == start || address < start + region.range.extent().bytes;
    return matches ? std::prev(after) : all.end();
  }

  void remove_if_unused(Map::iterator arena) {
    if (Region& region = arena->second; region.is_closed && region.blocks.empty()) {
      set_usable(region.pages, region.bytes, true);
      region.heap->free(std::move(region.range));
      all.erase(arena);
    }
  }

  void before_fork() {
    mutex.lock();
    for (auto& [start, region] : all) {
      try {
        if (region.shares_tensors()) {
          region.update_copy();
        }
      } catch (const Error&) {
        region.copy = Mapping();
      }
    }
    has_copies = true;
  }

  void after_fork_in_child() {
    for (auto& [start, region] : all) {
      if (region.shares_tensors()) {
        region.make_private();
      }
      region.is_inherited = true;
    }
    mutex.unlock();
  }

  std::mutex mutex;
  Map all;
  std::atomic<bool> has_copies = false;
};

/// Never destroyed, because tensors may be freed by the destructors of static objects.
Regions& regions() {
  static Regions* const instance = [] {
    ::pthread_atfork([] { regions().before_fork(); }, [] { regions().mutex.unlock(); },
                     [] { regions().after_fork_in_child(); });
    return new Regions;
  }();
  return *instance;
}

}  // namespace

Arena::Arena(std::shared_ptr<Heap> heap, std::size_t capacity) {
  try {
    Mapping range = heap->allocate_sparse(capacity);
    base_ = range.data();
    const std::scoped_lock lock(regions().mutex);
    regions().all.emplace(base_, Region{.heap = std::move(heap),
                                        .pages = base_,
                                        .range = std::move(range),
                                        .unused = FreeRanges(capacity)});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): `base_` stays null.
  }
}

Arena::~Arena() {
  const std::scoped_lock lock(regions().mutex);
  if (const auto own = regions().all.find(base_); own != regions().all.end()) {
    own->second.is_closed = true;
    regions().remove_if_unused(own);
  }
}

std::size_t Arena::footprint(std::size_t bytes) {
  return round_up(bytes, kLine) + kGap;
}

void* Arena::allocate(std::size_t bytes) const {
  const std::scoped_lock lock(regions().mutex);
  const auto own = regions().all.find(base_);
  if (own == regions().all.end() || own->second.is_inherited) {
    return nullptr;
  }
  Region& region = own->second;
  const std::optional<std::uint64_t> start = region.unused->take(footprint(bytes));
  if (!start) {
    return nullptr;
  }
  const std::size_t first = region.has_holes ? *start / page_bytes() * page_bytes() : region.bytes;
  const std::size_t end = round_up(*start + footprint(bytes), page_bytes());
  try {
    if (first < end) {
      region.heap->reserve({region.range.extent().offset + first, end - first});
    }
  } catch (const Error&) {
    region.unused->give_back(*start, footprint(bytes));
    return nullptr;
  }
  if (end > region.bytes) {
    set_usable(base_ + region.bytes, end - region.bytes, false);
    region.bytes = end;
  }
  region.blocks.emplace(base_ + *start, bytes);
  set_usable(base_ + *start, bytes, true);
  return base_ + *start;
}

void release_idle_pages() {
  const std::size_t page = page_bytes();
  const std::scoped_lock lock(regions().mutex);
  for (auto& [base, region] : regions().all) {
    if (!region.range || region.is_inherited) {
      continue;
    }
    for (const auto& [begin, end] : region.unused->ends()) {
      const std::size_t first = round_up(begin, page);
      if (const std::size_t last = std::min(end / page * page, region.bytes); first < last) {
        region.heap->unreserve({region.range.extent().offset + first, last - first});
        region.has_holes = true;
      }
    }
  }
}

bool is_arena_block(void* data) {
  const std::scoped_lock lock(regions().mutex);
  const auto found = regions().find(data);
  return found != regions().all.end() && found->second.blocks.contains(data);
}

void overlay_allocation(const std::shared_ptr<Heap>& heap, void* allocation, void* data,
                        std::size_t bytes) {
  const std::size_t page = page_bytes();
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(data) % page;
  const std::scoped_lock lock(regions().mutex);
  if (bytes < skipped + page || regions().find(allocation) != regions().all.end()) {
    return;
  }
  Region region{.heap = heap,
                .pages = static_cast<std::byte*>(data) + skipped,
                .bytes = (bytes - skipped) / page * page};
  try {
    heap->overlay(region.pages, region.bytes);
  } catch (const Error&) {
    return;
  }
  regions().all.emplace(static_cast<std::byte*>(allocation), std::move(region));
}

bool release_shared(void* allocation) noexcept {
  const std::scoped_lock lock(regions().mutex);
  const auto found = regions().find(allocation);
  if (found == regions().all.end()) {
    return false;
  }
  Region& region = found->second;
  if (region.range) {
    const std::size_t bytes = region.blocks.extract(allocation).mapped();
    set_usable(allocation, bytes, false);
    region.unused->give_back(static_cast<std::byte*>(allocation) - region.pages,
                             Arena::footprint(bytes));
    regions().remove_if_unused(found);
    return true;
  }
  try {
    region.heap->remove_overlay(region.pages);
  } catch (const Error&) {
    return true;  // Its pages are still shared, so the allocation must never be used again.
  }
  regions().all.erase(found);
  return false;
}

void drop_fork_copies() {
  if (regions().has_copies.exchange(false)) {
    const std::scoped_lock lock(regions().mutex);
    for (auto& [start, region] : regions().all) {
      region.copy = Mapping();
    }
  }
}

}  // namespace isograd

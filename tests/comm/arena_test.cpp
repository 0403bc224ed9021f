#include "comm/shm/arena.h"

#include <sys/stat.h>

#include <cstring>
#include <span>

#include "support/ranks.h"

namespace isograd::testing {
namespace {

constexpr std::size_t kBlockBytes = 100'000;

std::size_t bytes_in(const Heap& heap) {
  struct stat status{};
  EXPECT_EQ(::fstat(heap.file(), &status), 0);
  return status.st_blocks * 512;
}

TEST(Arena, StaysWithinItsCapacityAndReusesTheLowestBlock) {
  const auto heap = std::make_shared<Heap>();
  const Arena arena(heap, 2 * Arena::footprint(kBlockBytes));
  EXPECT_EQ(bytes_in(*heap), 0);
  void* first = arena.allocate(kBlockBytes);
  EXPECT_LT(bytes_in(*heap), 2 * kBlockBytes);
  void* second = arena.allocate(kBlockBytes);
  EXPECT_EQ(arena.allocate(1), nullptr);
  EXPECT_EQ(heap->locate(second, kBlockBytes).bytes, kBlockBytes);
  EXPECT_TRUE(release_shared(first));
  EXPECT_TRUE(release_shared(second));
  EXPECT_FALSE(is_arena_block(first));
  EXPECT_EQ(arena.allocate(2 * kBlockBytes), first);
  EXPECT_TRUE(release_shared(first));
}

TEST(Arena, ABlockOutlivesItsArenaAndThenGivesAllPagesBack) {
  const auto heap = std::make_shared<Heap>();
  void* block = Arena(heap, Arena::footprint(kBlockBytes)).allocate(kBlockBytes);
  std::memset(block, 1, kBlockBytes);
  EXPECT_GE(bytes_in(*heap), kBlockBytes);
  EXPECT_TRUE(release_shared(block));
  EXPECT_EQ(bytes_in(*heap), 0);
}

TEST(Arena, GivesIdlePagesBackAndTakesThemAgain) {
  const auto heap = std::make_shared<Heap>();
  const Arena arena(heap, 2 * Arena::footprint(kBlockBytes));
  void* idle = arena.allocate(kBlockBytes);
  const std::span kept(static_cast<char*>(arena.allocate(kBlockBytes)), kBlockBytes);
  std::ranges::fill(kept, 5);
  const std::size_t with_both = bytes_in(*heap);
  release_shared(idle);
  release_idle_pages();
  EXPECT_LE(bytes_in(*heap), with_both - kBlockBytes + page_bytes());
  EXPECT_EQ(std::ranges::count(kept, 5), kBlockBytes);
  EXPECT_EQ(arena.allocate(kBlockBytes), idle);
  EXPECT_EQ(bytes_in(*heap), with_both);
  release_shared(idle);
  release_shared(kept.data());
}

TEST(Arena, AnOverlayKeepsTheValuesAndSharesOnlyWholePages) {
  const auto heap = std::make_shared<Heap>();
  std::vector<char> memory(kBlockBytes, 5);
  overlay_allocation(heap, memory.data(), &memory[100], kBlockBytes - 200);
  const Location shared = heap->locate(memory.data(), kBlockBytes);
  EXPECT_GE(shared.skipped, 100);
  EXPECT_GT(shared.bytes + (2 * page_bytes()), kBlockBytes - 200);
  EXPECT_LE(shared.skipped + shared.bytes, kBlockBytes - 100);
  EXPECT_EQ(std::ranges::count(memory, 5), kBlockBytes);
  EXPECT_FALSE(release_shared(memory.data()));
  EXPECT_EQ(heap->locate(memory.data(), kBlockBytes).bytes, 0);
  EXPECT_EQ(bytes_in(*heap), 0);
}

}  // namespace
}  // namespace isograd::testing

#include "comm/shm/heap.h"

#include <sys/resource.h>
#include <sys/stat.h>

#include <unistd.h>

#include <fstream>

#include "support/ranks.h"

namespace isograd::testing {
namespace {

TEST(Heap, FreesItsReservationIfTheMappingFails) {
  fork_ranks({.size = 1}, [](int /*rank*/) {
    Heap heap;
    std::size_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    rlimit limit{};
    ASSERT_EQ(::getrlimit(RLIMIT_AS, &limit), 0);
    // Address space for reporting the error, but not for the block.
    constexpr std::size_t kRoom = std::size_t{16} << 20;
    const rlimit tight{.rlim_cur = (pages * ::sysconf(_SC_PAGESIZE)) + kRoom,
                       .rlim_max = limit.rlim_max};
    ASSERT_EQ(::setrlimit(RLIMIT_AS, &tight), 0);
    const std::string message = error_of<Error>([&] { heap.allocate(2 * kRoom); });
    ASSERT_EQ(::setrlimit(RLIMIT_AS, &limit), 0);

    EXPECT_THAT(message, ::testing::HasSubstr("Could not map"));
    struct stat status{};
    ASSERT_EQ(::fstat(heap.file(), &status), 0);
    EXPECT_EQ(status.st_blocks, 0);
  });
}

TEST(Heap, JoinsFreedRangesAndHandsThemOutZeroed) {
  constexpr std::size_t kBlock = std::size_t{1} << 20;
  Heap heap;
  std::vector<Mapping> blocks;
  for (int index = 0; index < 4; ++index) {
    *blocks.emplace_back(heap.allocate(kBlock)).data() = std::byte{1};
  }
  heap.free(std::move(blocks[0]));
  heap.free(std::move(blocks[2]));
  EXPECT_EQ(heap.allocate(2 * kBlock).extent().offset, 4 * kBlock);
  heap.free(std::move(blocks[1]));

  const Mapping joined = heap.allocate(3 * kBlock);
  EXPECT_EQ(joined.extent().offset, 0U);
  EXPECT_EQ(joined.data()[kBlock], std::byte{0});
  EXPECT_EQ(*blocks[3].data(), std::byte{1});
}

}  // namespace
}  // namespace isograd::testing

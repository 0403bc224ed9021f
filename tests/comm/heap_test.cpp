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

}  // namespace
}  // namespace isograd::testing

#include "compat/cpu_allocator.h"

#include <ATen/ATen.h>
#include <c10/core/CPUAllocator.h>

#include <array>

#include "support/ranks.h"

namespace isograd::testing {
namespace {

alignas(64) std::array<float, 1000> own_memory;
std::vector<void*> released;

// In a child, because the wrapper stays for good.
TEST(CpuAllocator, ServesTensorsFromTheHookAndSeesThemFreed) {
  fork_ranks({1}, [](int /*rank*/) {
    const at::Tensor older = at::ones({10});
    ASSERT_TRUE(wrap_cpu_allocator([](void* data) {
      released.push_back(data);
      return data == own_memory.data();
    }));
    set_allocation_hook([](std::size_t bytes) -> void* {
      return bytes == sizeof own_memory ? own_memory.data() : nullptr;
    });
    const at::Tensor tensor = at::full({1000}, 3.0F);
    EXPECT_EQ(tensor.data_ptr(), own_memory.data());
    tensor.resize_({2000});
    EXPECT_EQ(tensor[999].item<float>(), 3);
    EXPECT_THAT(released, ::testing::ElementsAre(own_memory.data()));

    void* address = older.data_ptr();
    EXPECT_TRUE(watch_release(older.storage()));
    older.resize_({20});
    EXPECT_EQ(released.back(), address);
    EXPECT_FALSE(watch_release(at::from_blob(own_memory.data(), {1}).storage()));
    // As oneDNN does.
    c10::GetCPUAllocator()->raw_deallocate(c10::GetCPUAllocator()->raw_allocate(7));
    EXPECT_EQ(released.size(), 3);
  });
}

}  // namespace
}  // namespace isograd::testing

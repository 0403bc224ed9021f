// tests/python/test_pool.py has the rest of the pool's promises.

#include <c10/core/CPUAllocator.h>

#include <atomic>

#include "comm/tensor_pool.h"
#include "sharding/twins.h"

namespace isograd::testing {
namespace {

constexpr std::int64_t kPooledWidth = 200;

struct CountingAllocator final : c10::Allocator {
  c10::DataPtr allocate(std::size_t bytes) override {
    matrices += bytes == kPooledWidth * kPooledWidth * sizeof(float) ? 1 : 0;
    return c10::GetDefaultCPUAllocator()->allocate(bytes);
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
    return c10::GetDefaultCPUAllocator()->raw_deleter();
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  std::atomic<int> matrices{0};
};

TEST(Pool, LeavesAProgramsOwnAllocatorInCharge) {
  for (const int first_step_with_it : {0, 3}) {
    run_ranks({2}, [=](const Group& world) {
      static CountingAllocator own;
      const auto install_at = [&](int step) {
        if (step == first_step_with_it) {
          c10::SetCPUAllocator(&own);
        }
      };
      install_at(0);
      const auto model = std::make_shared<torch::nn::Module>();
      const at::Tensor weight =
          model->register_parameter("w", at::zeros({kPooledWidth, kPooledWidth}));
      bool was_pooled = false;
      weight.register_hook([&](const at::Tensor& gradient) { was_pooled = is_pooled(gradient); });
      ShardedOptimizer optimizer(model->parameters(), torch::optim::SGDOptions(1), world);
      const DataParallel parallel(model, optimizer);
      for (int step = 0; step < 6; ++step) {
        install_at(step);
        const int before = own.matrices;
        optimizer.zero_grad();
        at::full({1, kPooledWidth}, 2.0 * world.rank()).mm(weight).sum().backward();
        optimizer.step();
        EXPECT_EQ(was_pooled, step < first_step_with_it);
        EXPECT_EQ(own.matrices > before, step >= first_step_with_it);
      }
      EXPECT_EQ(c10::GetCPUAllocator(), &own);
      EXPECT_TRUE(weight.eq(-6).all().item<bool>());
    });
  }
}

}  // namespace
}  // namespace isograd::testing

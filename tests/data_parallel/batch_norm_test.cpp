#include <torch/autograd.h>
#include <torch/nn/modules/batchnorm.h>

#include <array>

#include "data_parallel/twins.h"

namespace isograd::testing {
namespace {

TEST(SyncBatchNorm, EqualsBatchNormOverAllSamples) {
  run_ranks({3}, [](const Group& world) {
    const std::array<std::int64_t, 4> starts{0, 3, 4, 4};
    const auto share = [&](const at::Tensor& all) {
      return all.slice(0, starts.at(world.rank()), starts.at(world.rank() + 1));
    };
    SyncBatchNorm norm(2, world);
    torch::nn::BatchNorm1d reference(2);
    const DataParallel parallel(norm, world);

    for (int step = 0; step < 2; ++step) {
      const at::Tensor all = (batch(0, step, {4, 2, 3}) + 5).requires_grad_();
      const at::Tensor weights = batch(1, step, {4, 2, 3});
      const at::Tensor expected = reference(all);
      reference->zero_grad();
      (expected * weights).sum().backward();

      const at::Tensor own = share(all).detach().requires_grad_();
      const at::Tensor output = norm(own);
      norm->zero_grad();
      (output * share(weights)).sum().backward();

      EXPECT_TRUE(output.allclose(share(expected), 1e-4, 1e-5));
      EXPECT_TRUE(own.grad().allclose(share(all.grad()), 1e-4, 1e-5));
      EXPECT_TRUE(norm->weight.grad().allclose(reference->weight.grad() / 3, 1e-4, 1e-5));
      EXPECT_TRUE(norm->bias.grad().allclose(reference->bias.grad() / 3, 1e-4, 1e-5));
      for (const auto& buffer : reference->named_buffers()) {
        EXPECT_TRUE(norm->named_buffers()[buffer.key()].allclose(buffer.value())) << buffer.key();
      }
    }

    if (world.rank() == 0) {
      norm->eval();
      reference->eval();
      EXPECT_TRUE(norm(batch(0, 0, {5, 2})).allclose(reference(batch(0, 0, {5, 2})), 1e-4, 1e-5));
    }
    world.barrier();
  });
}

TEST(SyncBatchNorm, RefusesTooFewSamplesAndWrongSizes) {
  run_ranks({2}, [](const Group& world) {
    SyncBatchNorm norm(2, world);
    EXPECT_THAT(error_of<UsageError>([&] { norm(at::ones({world.rank(), 2})); }),
                ::testing::HasSubstr("have 1 between them"));
    EXPECT_THAT(error_of<UsageError>([&] { norm(at::ones({4, 3})); }),
                ::testing::HasSubstr("(N, 2, ...), but got float32 [4, 3]"));
  });
}

}  // namespace
}  // namespace isograd::testing

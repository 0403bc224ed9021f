#include <ATen/ATen.h>

#include "comm/transports.h"

namespace isograd::testing {
namespace {

class Conformance : public ::testing::TestWithParam<Carrier> {};
INSTANTIATE_TEST_SUITE_P(, Conformance, ::testing::Values(kShm, kShmInTinyChunks, kGloo));

TEST_P(Conformance, ReducesAndSends) {
  run_ranks(GetParam().ranks(3), [](const Group& world) {
    EXPECT_EQ(world.transport(), GetParam().transport);
    const at::Tensor values = at::arange(100000, at::kFloat);
    const at::Tensor sum = values * (world.rank() + 1);
    world.all_reduce(sum);
    EXPECT_TRUE(sum.equal(values * 6));
    const Work sent = world.send_async(values, (world.rank() + 1) % 3);
    world.recv(sum, (world.rank() + 2) % 3);
    sent.wait();
    EXPECT_TRUE(sum.equal(values));
    world.split(world.rank() % 2).barrier_async().wait();
  });
}

}  // namespace
}  // namespace isograd::testing

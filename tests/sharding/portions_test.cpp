#include "comm/portions.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <random>

#include "sharding/dealer.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

at::Tensor values(std::int64_t count, int tensor, int rank) {
  return at::randn({count}, at::detail::createCPUGenerator((100 * tensor) + rank + 1));
}

/// Random tensors, of which each rank leaves some out, go to their owners and come back.
void round_trip(const Group& world, Dealer::Cut cut, unsigned seed) {
  Communicator& comm = *Internals::comm(world);
  std::mt19937 random(seed);
  Dealer dealer(world.size(), cut);
  Shipment shipment;
  std::vector<at::Tensor> means;
  for (int tensor = 0; tensor < 12; ++tensor) {
    // Shared memory stages a long range in another way.
    const std::int64_t count = seed == 0 && tensor == 5
                                   ? 270'001 * world.size()
                                   : static_cast<std::int64_t>(random() % (1U << (random() % 17)));
    const int absent = static_cast<int>(random() % (2 * world.size()));
    const Split split = dealer.deal(count);
    means.push_back(at::zeros({count}));
    for (int rank = 0; rank < world.size(); ++rank) {
      means.back() += rank == absent ? at::zeros({count}) : values(count, tensor, rank);
    }
    means.back() /= 7;
    shipment.portions.push_back(
        {split, world.rank() == absent ? at::Tensor() : values(count, tensor, world.rank()),
         at::empty({split.range(world.rank()).size})});
  }
  Delivery::to_owners(comm, "the test", shipment, std::make_shared<double>(7)).finish();
  for (std::size_t index = 0; index < means.size(); ++index) {
    Portion& portion = shipment.portions[index];
    const auto [begin, size] = portion.split.range(world.rank());
    EXPECT_TRUE(portion.own.equal(means[index].narrow(0, begin, size))) << index;
  }
  Delivery::from_owners(comm, "the test", shipment).finish();
  for (std::size_t index = 0; index < means.size(); ++index) {
    const at::Tensor& whole = shipment.portions[index].whole;
    EXPECT_TRUE(!whole.defined() || whole.equal(means[index])) << index;
  }
}

TEST(Portions, ReachTheirOwnersAndComeBackExactly) {
  for (const int ranks : {1, 3, 5}) {
    for (const char* transport : {"auto", "gloo"}) {
      run_ranks({ranks, {{"ISOGRAD_TRANSPORT", transport}, {"ISOGRAD_CHUNK_BYTES", "5000"}}},
                [](const Group& world) {
                  for (unsigned seed = 0; seed < 10; ++seed) {
                    round_trip(world, Dealer::Cut::Slices, seed);
                    round_trip(world, Dealer::Cut::WholeTensors, seed);
                  }
                });
    }
  }
}

}  // namespace
}  // namespace isograd::testing

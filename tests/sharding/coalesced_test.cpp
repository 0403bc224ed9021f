#include "comm/coalesced.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include <random>

#include "sharding/partitioner.h"
#include "support/ranks.h"

namespace isograd::testing {
namespace {

at::Tensor values(std::int64_t count, int tensor, int rank) {
  return at::randn({count}, at::detail::createCPUGenerator((100 * tensor) + rank + 1));
}

/// Random tensors, of which each rank leaves some out, go to their owners and come back.
void round_trip(const Group& world, Partitioner::Cut cut, unsigned seed) {
  Communicator& comm = *Internals::comm(world);
  std::mt19937 random(seed);
  Partitioner partitioner(world.size(), cut);
  ShardBatch batch;
  std::vector<at::Tensor> means;
  for (int tensor = 0; tensor < 12; ++tensor) {
    // Shared memory stages a long range in another way.
    const std::int64_t count = seed == 0 && tensor == 5
                                   ? 270'001 * world.size()
                                   : static_cast<std::int64_t>(random() % (1U << (random() % 17)));
    const int absent = static_cast<int>(random() % (2 * world.size()));
    const ShardSpec spec = partitioner.assign(count);
    means.push_back(at::zeros({count}));
    for (int rank = 0; rank < world.size(); ++rank) {
      means.back() += rank == absent ? at::zeros({count}) : values(count, tensor, rank);
    }
    means.back() /= 7;
    batch.shards.push_back(
        {spec, world.rank() == absent ? at::Tensor() : values(count, tensor, world.rank()),
         at::empty({spec.range(world.rank()).size})});
  }
  CoalescedWork::reduce_scatter(comm, "the test", batch, std::make_shared<double>(7)).finish();
  for (std::size_t index = 0; index < means.size(); ++index) {
    TensorShard& shard = batch.shards[index];
    const auto [begin, size] = shard.spec.range(world.rank());
    EXPECT_TRUE(shard.own.equal(means[index].narrow(0, begin, size))) << index;
  }
  CoalescedWork::all_gather(comm, "the test", batch).finish();
  for (std::size_t index = 0; index < means.size(); ++index) {
    const at::Tensor& whole = batch.shards[index].whole;
    EXPECT_TRUE(!whole.defined() || whole.equal(means[index])) << index;
  }
}

TEST(CoalescedShards, ReachTheirOwnersAndComeBackExactly) {
  for (const int ranks : {1, 3, 5}) {
    for (const char* transport : {"auto", "gloo"}) {
      run_ranks({ranks, {{"ISOGRAD_TRANSPORT", transport}, {"ISOGRAD_CHUNK_BYTES", "5000"}}},
                [](const Group& world) {
                  for (unsigned seed = 0; seed < 10; ++seed) {
                    round_trip(world, Partitioner::Cut::Slices, seed);
                    round_trip(world, Partitioner::Cut::WholeTensors, seed);
                  }
                });
    }
  }
}

}  // namespace
}  // namespace isograd::testing

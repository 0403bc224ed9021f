#include <utility>
#include <vector>

#include "checks.h"

namespace release {
namespace {

using isograd::ReduceOp;

at::Tensor values_of(int rank) {
  return at::arange(1, 7, at::kDouble) * (rank + 1) + rank;
}

/// A row for each rank.
at::Tensor all_values() {
  return at::stack({values_of(0), values_of(1), values_of(2)});
}

at::Tensor room_for(int count) {
  return at::zeros({count}, at::kDouble);
}

void check_reductions(const isograd::Group& world) {
  const at::Tensor all = all_values();
  const at::Tensor bits = all.to(at::kLong);
  const std::vector<std::pair<ReduceOp, at::Tensor>> results = {
      {ReduceOp::Sum, all.sum(0)},
      {ReduceOp::Average, all.mean(0)},
      {ReduceOp::Product, all.prod(0)},
      {ReduceOp::Min, all.amin(0)},
      {ReduceOp::Max, all.amax(0)},
      {ReduceOp::BitAnd, bits[0] & bits[1] & bits[2]},
      {ReduceOp::BitOr, bits[0] | bits[1] | bits[2]},
      {ReduceOp::BitXor, bits[0] ^ bits[1] ^ bits[2]}};
  for (const auto& [op, wanted] : results) {
    const at::Tensor tensor = world.empty({6}, wanted.scalar_type());
    tensor.copy_(values_of(world.rank()));
    world.all_reduce(tensor, op);
    expect_close(tensor, wanted);
  }
  expect(world.empty({2, 3}).scalar_type() == at::kFloat);
}

void check_calls(const isograd::Group& world, bool blocking) {
  const int rank = world.rank();
  const at::Tensor all = all_values();
  const at::Tensor own = values_of(rank);

  at::Tensor out = own.clone();
  blocking ? world.all_reduce(out) : world.all_reduce_async(out).wait();
  expect_close(out, all.sum(0));

  out = own.clone();
  blocking ? world.reduce(out, 1, ReduceOp::Max) : world.reduce_async(out, 1, ReduceOp::Max).wait();
  expect_close(out, rank == 1 ? all.amax(0) : own);

  out = own.clone();
  blocking ? world.broadcast(out, 2) : world.broadcast_async(out, 2).wait();
  expect_close(out, all[2]);

  out = room_for(18);
  blocking ? world.all_gather(out, own) : world.all_gather_async(out, own).wait();
  expect_close(out, all.flatten());

  out = room_for(18);
  blocking ? world.gather(out, own, 1) : world.gather_async(out, own, 1).wait();
  expect_close(out, rank == 1 ? all.flatten() : room_for(18));

  out = room_for(2);
  blocking ? world.scatter(out, own, 1) : world.scatter_async(out, own, 1).wait();
  expect_close(out, all[1].narrow(0, 2 * rank, 2));

  blocking ? world.reduce_scatter(out, own) : world.reduce_scatter_async(out, own).wait();
  expect_close(out, all.sum(0).narrow(0, 2 * rank, 2));

  out = room_for(6);
  blocking ? world.all_to_all(out, own) : world.all_to_all_async(out, own).wait();
  expect_close(out, all.narrow(1, 2 * rank, 2).flatten());

  // Rank r gets r + 1 elements from each.
  const std::vector<std::int64_t> received(kRanks, rank + 1);
  out = room_for(kRanks * (rank + 1));
  blocking ? world.all_to_all(out, own, received, {1, 2, 3})
           : world.all_to_all_async(out, own, received, {1, 2, 3}).wait();
  expect_close(out, all.split_with_sizes({1, 2, 3}, 1)[rank].flatten());

  blocking ? world.barrier() : world.barrier_async().wait();
}

void check_messages(const isograd::Group& world) {
  const int next = (world.rank() + 1) % kRanks;
  const int previous = (world.rank() + 2) % kRanks;
  const at::Tensor out = room_for(6);

  const isograd::Work sent = world.send_async(values_of(world.rank()), next, 7);
  world.recv(out, previous, 7);
  sent.wait();
  expect(sent.done());
  expect_close(out, values_of(previous));

  const isograd::Work received = world.recv_async(out, next);
  expect(!received.done());
  world.barrier();
  world.send(values_of(world.rank()), previous);
  received.wait();
  expect_close(out, values_of(next));
}

void check_split(const isograd::Group& world) {
  const int rank = world.rank();
  const isograd::Group part = world.split(rank % 2, -rank);
  expect(part.size() == (rank == 1 ? 1 : 2) && part.rank() == (rank == 0 ? 1 : 0));
  const at::Tensor tensor = values_of(rank);
  part.all_reduce(tensor);
  expect_close(tensor, rank == 1 ? values_of(1) : values_of(0) + values_of(2));
  expect(world.split(0).rank() == rank);
}

}  // namespace

void check_collectives(const isograd::Group& world) {
  check_reductions(world);
  check_calls(world, /*blocking=*/true);
  check_calls(world, /*blocking=*/false);
  check_messages(world);
  check_split(world);
  const at::Device device = isograd::select_device(world);
  expect(device.is_cpu() == !torch::cuda::is_available());
}

}  // namespace release

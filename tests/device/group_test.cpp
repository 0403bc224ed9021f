// A device's tensors get what the CPU's do, and faults end in errors there too.

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>

#include <csignal>
#include <limits>

#include "base/text.h"
#include "comm/communicator.h"
#include "comm/device_link.h"
#include "comm/kernels.h"
#include "device/rig.h"

namespace isograd::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

/// Takes tensors of zeros and of this rank's values, with one row for each rank.
using Collective = std::function<Work(const at::Tensor& output, const at::Tensor& input)>;

void expect_as_on_the_cpu(const Rank& rank, const at::Tensor& values, const Collective& start) {
  const at::Tensor input = values.clone();
  const at::Tensor output = at::zeros_like(values);
  const at::Tensor device_input = input.to(rank.device);
  const at::Tensor device_output = output.to(rank.device);
  start(output, input).wait();
  start(device_output, device_input).wait();
  const auto same = [](const at::Tensor& actual, const at::Tensor& expected) {
    return actual.cpu()
        .to(at::kComplexDouble)
        .allclose(expected.to(at::kComplexDouble), 1e-6, 1e-6, /*equal_nan=*/true);
  };
  EXPECT_TRUE(same(device_input, input));
  EXPECT_TRUE(same(device_output, output));
}

at::Tensor values_of(const Group& world, at::ScalarType dtype, std::int64_t columns = 5) {
  at::manual_seed(world.rank());
  const at::Tensor values = at::randint(0, 4, {world.size(), columns}, at::kFloat);
  return (at::isComplexType(dtype) ? at::complex(values, values.flip(1)) : values).to(dtype);
}

TEST_P(OnEveryRoute, TensorsTakeTheirRoute) {
  run([](const Rank& rank) {
    ::testing::internal::CaptureStderr();
    rank.world.all_reduce(at::ones({2}).to(rank.device));
    const std::string said = ::testing::internal::GetCapturedStderr();
    const DeviceLink& link = *Internals::comm(rank.world)->device_link();
    EXPECT_EQ(link.group() != nullptr, GetParam().over == Route::Over::Device);
    if (GetParam().over == Route::Over::SharedMemory && rank.world.rank() == 0) {
      EXPECT_THAT(said, AllOf(HasSubstr("isograd: ranks 0"), HasSubstr("share the device"),
                              HasSubstr("fall back to the host")));
    } else {
      EXPECT_THAT(said, ::testing::Not(HasSubstr("isograd:")));
    }
  });
}

TEST_P(OnEveryRoute, ReductionsGiveWhatTheyDoOnTheCpu) {
  run([](const Rank& rank) {
    const Group& world = rank.world;
    for (const at::ScalarType dtype : {at::kBool, at::kShort, at::kLong, at::kBFloat16, at::kFloat,
                                       at::kDouble, at::kComplexFloat}) {
      for (const ReduceOp op : {ReduceOp::Sum, ReduceOp::Average, ReduceOp::Product, ReduceOp::Min,
                                ReduceOp::Max, ReduceOp::BitXor}) {
        if (!can_reduce(dtype, op)) {
          continue;
        }
        SCOPED_TRACE(text(name_of(op), " of ", name_of(dtype)));
        const at::Tensor values = values_of(world, dtype);
        if (values.is_floating_point() && world.rank() == 0) {
          values[0][1] = std::numeric_limits<float>::quiet_NaN();
        }
        expect_as_on_the_cpu(rank, values, [&](const auto&, const auto& in) {
          return world.all_reduce_async(in.t(), op);
        });
        expect_as_on_the_cpu(rank, values, [&](const auto&, const auto& in) {
          return world.reduce_async(in, world.size() - 1, op);
        });
        expect_as_on_the_cpu(rank, values, [&](const auto& out, const auto& in) {
          return world.reduce_scatter_async(out[0], in, op);
        });
      }
    }
  });
}

TEST_P(OnEveryRoute, TheOtherCollectivesGiveWhatTheyDoOnTheCpu) {
  run([](const Rank& rank) {
    const Group& world = rank.world;
    const int root = world.size() - 1;
    using Tensor = const at::Tensor&;
    const std::vector<Collective> collectives{
        [&](Tensor, Tensor in) { return world.broadcast_async(in.t(), root); },
        [&](Tensor out, Tensor in) { return world.all_gather_async(out, in[0]); },
        [&](Tensor, Tensor in) { return world.all_gather_async(in, in[0]); },
        [&](Tensor out, Tensor in) { return world.gather_async(out, in[0], root); },
        [&](Tensor out, Tensor in) { return world.scatter_async(out[0], in, root); },
        [&](Tensor out, Tensor in) { return world.all_to_all_async(out, in); },
        [&](Tensor, Tensor in) { return world.all_reduce_async(in); }};
    for (std::size_t index = 0; index < collectives.size(); ++index) {
      SCOPED_TRACE(index);
      expect_as_on_the_cpu(rank, values_of(world, at::kFloat), collectives[index]);
      expect_as_on_the_cpu(rank, values_of(world, at::kShort), collectives[index]);
      expect_as_on_the_cpu(rank, values_of(world, at::kFloat, 0), collectives[index]);
    }
  });
}

TEST_P(BetweenRanks, NarrowFloatsAreSummedIn32Bits) {
  run([](const Rank& rank) {
    // Their sum is beyond float16.
    const at::Tensor large = at::full({3}, 60000, at::kHalf).to(rank.device);
    Operation average = Operation::all_reduce(large, ReduceOp::Average);
    average.divisor = 2 * rank.world.size();
    Internals::comm(rank.world)->run(average);
    EXPECT_TRUE(large.cpu().eq(30000).all().item<bool>());
  });
}

TEST_P(BetweenRanks, MessagesKeepTheirOrderAndFollowTheStream) {
  run([](const Rank& rank) {
    const Group& world = rank.world;
    const at::Tensor column = at::zeros({3, 2}).to(rank.device).select(1, 0);
    const c10::StreamGuard guard(rank.new_stream());
    if (world.rank() == 0) {
      rig::hold(guard.current_stream());
      const Work first = world.send_async(column.fill_(1), 1);
      world.send(at::full({3}, 2.0), 1);
      first.wait();
    } else if (world.rank() == 1) {
      const at::Tensor second = at::zeros({3});
      const Work first = world.recv_async(column, 0);
      world.recv(second, 0);
      first.wait();
      EXPECT_TRUE(column.cpu().equal(at::ones({3})));
      EXPECT_TRUE(second.equal(at::full({3}, 2.0)));
    }
  });
}

TEST_P(BetweenRanks, DifferentDevicesAreAMismatch) {
  run([](const Rank& rank) {
    const at::Tensor tensor = at::ones({2}).to(rank.world.rank() == 0 ? at::kCPU : rank.device);
    EXPECT_THAT(error_of<MismatchError>([&] { rank.world.all_reduce(tensor); }),
                HasSubstr("rank 0 passed 2 float32 on cpu, rank 1 passed 2 float32 on "));
  });
}

TEST_P(BetweenRanks, DifferentSizesAreAMismatchThatFreesTheDevice) {
  run([](const Rank& rank) {
    rank.world.all_reduce(at::ones({2}).to(rank.device));
    const at::Tensor tensor = at::ones({rank.world.rank() == 0 ? 2 : 100000}).to(rank.device);
    EXPECT_THAT(error_of<MismatchError>([&] { rank.world.all_reduce_async(tensor).wait(); }),
                HasSubstr("rank 0 passed 2 float32, rank 1 passed 100000 float32"));
    rank.synchronize();
  });
}

TEST_P(BetweenDevices, SplitsThatDifferAreAMismatch) {
  run([](const Rank& rank) {
    const int size = rank.world.size();
    const at::Tensor input = at::ones({size * (rank.world.rank() + 1)}).to(rank.device);
    EXPECT_THAT(error_of<MismatchError>([&] { rank.world.all_to_all(input.clone(), input); }),
                AllOf(HasSubstr(" sends "), HasSubstr(" expects ")));
  });
}

TEST_P(BetweenDevices, ARankThatDiesInsideACallFreesTheOthersDevices) {
  run(
      [](const Rank& rank) {
        const at::Tensor tensor = at::ones({1000}).to(rank.device);
        rank.world.all_reduce(tensor);
        rank.synchronize();
        // The hosts agree on the call, but rank 1's device never gets to it.
        if (rank.world.rank() == 1) {
          for (int count = 0; count < 10; ++count) {
            rig::hold(current_stream(rank.device));
          }
        }
        rank.world.all_reduce(tensor);
        if (rank.world.rank() == 1) {
          static_cast<void>(std::raise(SIGKILL));
        }
        rank.synchronize();
        EXPECT_THAT(error_of<PeerError>([&] { rank.world.all_reduce(tensor); }),
                    AllOf(HasSubstr("Rank 1"), HasSubstr("died"), HasSubstr("all_reduce #3")));
      },
      {1});
}

TEST_P(OnEveryRoute, TensorsOnTwoDevicesAreRefusedWithoutHarm) {
  run([](const Rank& rank) {
    const at::Tensor own = at::ones({1}).to(rank.device);
    EXPECT_THAT(
        error_of<UsageError>([&] { rank.world.all_gather(at::empty({rank.world.size()}), own); }),
        HasSubstr("one tensor on cpu and one on"));
    rank.world.all_reduce(own);
    EXPECT_EQ(own.item<float>(), rank.world.size());
  });
}

}  // namespace
}  // namespace isograd::testing

// What every transport must do when nothing goes wrong.

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <isograd/init.h>
#include <sched.h>

#include <array>
#include <thread>

#include "base/cores.h"
#include "base/text.h"
#include "comm/conformance.h"

namespace isograd::testing {
namespace {

INSTANTIATE_TEST_SUITE_P(, Conformance, ::testing::Values(kShm, kShmInTinyChunks, kGloo, kTwoHosts),
                         ::testing::PrintToStringParamName());

constexpr std::array kDtypes{
    at::kBool,     at::kByte,   at::kChar,   at::kShort,         at::kInt,          at::kLong,
    at::kUInt16,   at::kUInt32, at::kUInt64, at::kFloat8_e4m3fn, at::kFloat8_e5m2,  at::kHalf,
    at::kBFloat16, at::kFloat,  at::kDouble, at::kComplexFloat,  at::kComplexDouble};

/// Small whole numbers, which add and multiply exactly in any order. Every rank can compute every
/// other rank's values.
at::Tensor values(int rank, std::int64_t count, at::ScalarType dtype = at::kFloat) {
  at::manual_seed(rank);
  const bool has_sign = at::isSignedType(dtype);
  const auto draw = [&] { return at::randint(has_sign ? -3 : 0, 4, {count}, at::kDouble); };
  return (at::isComplexType(dtype) ? at::complex(draw(), draw()) : draw()).to(dtype);
}

/// Floats whose sum depends on the order.
at::Tensor noise(int rank, std::int64_t count, at::ScalarType dtype = at::kFloat) {
  at::manual_seed(rank);
  return at::randn({count}, dtype);
}

std::vector<at::Tensor> of_all(const Group& group, const std::function<at::Tensor(int)>& make) {
  std::vector<at::Tensor> tensors(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    tensors[rank] = make(rank);
  }
  return tensors;
}

at::Tensor combine(const at::Tensor& a, const at::Tensor& b, ReduceOp op) {
  switch (op) {
    case ReduceOp::Product:
      return a * b;
    case ReduceOp::Min:
      return at::minimum(a, b);
    case ReduceOp::Max:
      return at::maximum(a, b);
    case ReduceOp::BitAnd:
      return a & b;
    case ReduceOp::BitOr:
      return a | b;
    case ReduceOp::BitXor:
      return a ^ b;
    default:
      return a + b;
  }
}

/// The reference: LibTorch's own arithmetic, in rank order.
at::Tensor reduced(const std::vector<at::Tensor>& terms, ReduceOp op = ReduceOp::Sum) {
  const at::ScalarType dtype = terms[0].scalar_type();
  at::ScalarType wide = at::isIntegralType(dtype, /*includeBool=*/false) ? at::kLong : dtype;
  wide = at::isReducedFloatingType(dtype) ? at::kFloat : wide;
  at::Tensor result = terms[0].to(wide, /*non_blocking=*/false, /*copy=*/true);
  for (std::size_t rank = 1; rank < terms.size(); ++rank) {
    result = combine(result, terms[rank].to(wide), op);
  }
  if (op == ReduceOp::Average && wide == at::kLong) {
    // The sum wraps around before it is divided.
    result = result.to(dtype).to(wide).div(std::ssize(terms), "trunc");
  } else if (op == ReduceOp::Average) {
    (result.is_complex() ? at::view_as_real(result) : result).div_(std::ssize(terms));
  }
  return result.to(dtype);
}

::testing::AssertionResult same(const at::Tensor& actual, const at::Tensor& expected) {
  const auto wide = [](const at::Tensor& tensor) {
    return tensor.flatten().to(tensor.is_complex() ? at::kComplexDouble : at::kDouble);
  };
  if (actual.scalar_type() == expected.scalar_type() && wide(actual).equal(wide(expected))) {
    return ::testing::AssertionSuccess();
  }
  const at::Tensor wrong = (wide(actual) != wide(expected)).nonzero();
  return ::testing::AssertionFailure() << wrong.numel() << " of " << actual.numel() << " differ";
}

enum class Layout : std::uint8_t { Dense, Column };
enum class Form : std::uint8_t { Blocking, Async };

/// Makes every call once, with `count` elements per rank.
void check_calls(const Group& world, std::int64_t count, at::ScalarType dtype, Layout layout,
                 Form form) {
  SCOPED_TRACE(text(count, " ", dtype, layout == Layout::Column ? " in a column" : "",
                    form == Form::Async ? ", asynchronous" : ""));
  const int rank = world.rank();
  const int size = world.size();
  const int root = static_cast<int>(count % size);
  const bool async = form == Form::Async;
  const auto parts = of_all(world, [&](int r) { return values(r, count, dtype); });
  const auto wholes = of_all(world, [&](int r) { return values(size + r, count * size, dtype); });
  const auto part_of = [&](const at::Tensor& whole) {
    return whole.narrow(0, rank * count, count);
  };

  std::vector<at::Tensor> matrices;
  const auto place = [&](const at::Tensor& contents) {
    if (layout == Layout::Dense) {
      return contents.clone();
    }
    matrices.push_back(at::ones({contents.numel(), 3}).to(dtype));
    return matrices.back().select(1, 1).copy_(contents);
  };
  const auto blank = [&](std::int64_t length) { return place(values(99, length, dtype)); };

  at::Tensor out = place(parts[rank]);
  async ? world.all_reduce_async(out).wait() : world.all_reduce(out);
  EXPECT_TRUE(same(out, reduced(parts)));

  out = place(parts[rank]);
  async ? world.reduce_async(out, root).wait() : world.reduce(out, root);
  EXPECT_TRUE(same(out, rank == root ? reduced(parts) : parts[rank]));

  out = place(parts[rank]);
  async ? world.broadcast_async(out, root).wait() : world.broadcast(out, root);
  EXPECT_TRUE(same(out, parts[root]));

  const at::Tensor part = place(parts[rank]);
  out = blank(count * size);
  async ? world.all_gather_async(out, part).wait() : world.all_gather(out, part);
  EXPECT_TRUE(same(out, at::cat(parts)));

  out = rank == root ? blank(count * size) : at::Tensor();
  async ? world.gather_async(out, part, root).wait() : world.gather(out, part, root);
  EXPECT_TRUE(rank != root || same(out, at::cat(parts)));

  const at::Tensor whole = place(wholes[rank]);
  const at::Tensor source = rank == root ? whole : at::Tensor();
  out = blank(count);
  async ? world.scatter_async(out, source, root).wait() : world.scatter(out, source, root);
  EXPECT_TRUE(same(out, part_of(wholes[root])));

  out = blank(count);
  async ? world.reduce_scatter_async(out, whole).wait() : world.reduce_scatter(out, whole);
  EXPECT_TRUE(same(out, part_of(reduced(wholes))));

  out = blank(count * size);
  async ? world.all_to_all_async(out, whole).wait() : world.all_to_all(out, whole);
  EXPECT_TRUE(same(out, at::cat(of_all(world, [&](int r) { return part_of(wholes[r]); }))));

  async ? world.barrier_async().wait() : world.barrier();

  if (size > 1) {
    const int next = (rank + 1) % size;
    const int previous = (rank + size - 1) % size;
    out = blank(count);
    const Work pending = async ? world.recv_async(out, previous) : world.send_async(part, next);
    async ? world.send(part, next) : world.recv(out, previous);
    pending.wait();
    EXPECT_TRUE(same(out, parts[previous]));
  }

  EXPECT_TRUE(same(part, parts[rank]));
  EXPECT_TRUE(same(whole, wholes[rank]));
  for (const at::Tensor& matrix : matrices) {
    EXPECT_TRUE(same(matrix.slice(1, 0, 3, 2), at::ones({matrix.size(0), 2}).to(dtype)));
  }
}

TEST_P(Conformance, EveryCallWorksOnAnyNumberOfRanks) {
  on_ranks({1, 2, 3, 5}, [](const Group& world) {
    for (const Form form : {Form::Blocking, Form::Async}) {
      for (const std::int64_t count : {0, 1, 101}) {
        check_calls(world, count, at::kFloat, Layout::Dense, form);
      }
      check_calls(world, 37, at::kFloat, Layout::Column, form);
    }
  });
}

TEST_P(Conformance, EveryCallTakesEveryDtype) {
  on_ranks({3}, [](const Group& world) {
    for (const at::ScalarType dtype : kDtypes) {
      check_calls(world, 203, dtype, Layout::Dense, Form::Blocking);
    }
    check_calls(world, 7, at::kBFloat16, Layout::Column, Form::Async);
  });
}

TEST_P(Conformance, SizesAroundChunkBoundariesWork) {
  on_ranks({2, 3}, [](const Group& world) {
    const int unit = 16 * world.size();
    const int chunk = (GetParam().chunk_bytes + unit - 1) / unit * unit / 4;
    for (const int boundary : {chunk / world.size(), chunk, 2 * chunk}) {
      for (const int count : {boundary - 1, boundary, boundary + 1}) {
        if (world.transport() == "shm" || count == 2 * chunk + 1) {
          check_calls(world, count, at::kFloat, Layout::Dense, Form::Blocking);
        }
      }
    }
  });
}

TEST_P(Conformance, EveryReductionEqualsLibTorchOrIsRefused) {
  on_ranks({2, 3}, [](const Group& world) {
    for (const at::ScalarType dtype : kDtypes) {
      const auto terms = of_all(world, [&](int rank) { return values(rank, 150, dtype); });
      const bool integral = at::isIntegralType(dtype, /*includeBool=*/true);
      for (const auto& [op, allowed] :
           {std::pair{ReduceOp::Sum, true},
            {ReduceOp::Product, true},
            {ReduceOp::Average, dtype != at::kBool && dtype != at::kUInt64},
            {ReduceOp::Min, !at::isComplexType(dtype)},
            {ReduceOp::Max, !at::isComplexType(dtype)},
            {ReduceOp::BitAnd, integral},
            {ReduceOp::BitOr, integral},
            {ReduceOp::BitXor, integral}}) {
        SCOPED_TRACE(text(dtype, ", operation ", static_cast<int>(op)));
        const at::Tensor own = terms[world.rank()].clone();
        if (!allowed) {
          EXPECT_THROW(world.all_reduce(own, op), UsageError);
          continue;
        }
        const at::Tensor share = own.narrow(0, 0, 150 / world.size()).clone();
        world.reduce_scatter(share, own, op);
        world.all_reduce(own, op);
        EXPECT_TRUE(same(own, reduced(terms, op)));
        EXPECT_TRUE(same(share, own.chunk(world.size())[world.rank()]));
      }
    }
  });
}

TEST_P(Conformance, SumsAreInRankOrderOnSharedMemoryAndCloseOnGloo) {
  on_ranks({3, 5}, [](const Group& world) {
    for (const at::ScalarType dtype : {at::kFloat, at::kDouble}) {
      for (const int count : {200, GetParam().chunk_bytes + 5}) {
        auto terms = of_all(world, [&](int rank) { return noise(rank, count, dtype); });
        const at::Tensor expected = reduced(terms, ReduceOp::Average);
        for (const at::Tensor& own : {at::empty({count}, dtype), world.empty({count}, dtype)}) {
          world.all_reduce(own.copy_(terms[world.rank()]), ReduceOp::Average);
          EXPECT_TRUE(world.transport() == "shm" ? own.equal(expected)
                                                 : own.allclose(expected, 1e-5, 1e-6));
        }
        std::ranges::reverse(terms);
        EXPECT_FALSE(same(reduced(terms, ReduceOp::Average), expected));
      }
    }
  });
}

TEST_P(Conformance, HalfPrecisionNeitherOverflowsNorVanishesAndNanSpreads) {
  on_ranks({4}, [](const Group& world) {
    for (const double value : {30000.0, 6e-8}) {
      const at::Tensor own = at::full({300}, value, at::kHalf);
      world.all_reduce(own, ReduceOp::Average);
      EXPECT_TRUE(same(own, at::full({300}, value, at::kHalf)));
    }
    for (const ReduceOp op : {ReduceOp::Min, ReduceOp::Max}) {
      const at::Tensor own = at::ones({4});
      own[world.rank()] = std::nan("");
      world.all_reduce(own, op);
      EXPECT_TRUE(own.isnan().all().item<bool>());
    }
  });
}

TEST_P(Conformance, GroupTensorsReduceAloneMixedAndAfterFrees) {
  on_ranks({1, 3}, [](const Group& world) {
    const int count = std::max(GetParam().chunk_bytes, 500) + 3;
    const auto terms = of_all(world, [&](int rank) { return values(rank, count); });
    const auto check = [&](const at::Tensor& own) {
      world.all_reduce(own.copy_(terms[world.rank()]));
      EXPECT_TRUE(same(own, reduced(terms)));
    };
    const at::Tensor kept = world.empty({count});
    for (int round = 0; round < 3; ++round) {
      check(world.empty({count}));
      check(kept);
      check(world.rank() == round ? at::empty({count}) : kept);
      const at::Tensor larger = world.empty({count + 9}).fill_(7);
      check(larger.narrow(0, world.rank() + 1, count));
      EXPECT_EQ(larger[world.rank()].item<float>(), 7);
      EXPECT_EQ(larger[world.rank() + 1 + count].item<float>(), 7);
    }
    world.all_reduce(world.empty({0, 3}));
    EXPECT_EQ(world.empty({2, 3}, at::kHalf).sizes(), at::IntArrayRef({2, 3}));
  });
}

TEST_P(Conformance, OutputsMayOverlapInputs) {
  on_ranks({3}, [](const Group& world) {
    const auto wholes = of_all(world, [](int rank) { return values(rank, 900); });
    const auto own_part = [&](const at::Tensor& whole) { return whole.chunk(3)[world.rank()]; };

    at::Tensor buffer = wholes[world.rank()].clone();
    world.all_gather(buffer, buffer.narrow(0, 10, 300));
    EXPECT_TRUE(same(buffer, at::stack(wholes).narrow(1, 10, 300)));

    buffer = wholes[world.rank()].clone();
    world.reduce_scatter(buffer.narrow(0, 310, 300), buffer);
    EXPECT_TRUE(same(buffer.narrow(0, 310, 300), own_part(reduced(wholes))));

    buffer = wholes[world.rank()].clone();
    world.all_to_all(buffer, buffer);
    EXPECT_TRUE(same(buffer, at::cat(of_all(world, [&](int r) { return own_part(wholes[r]); }))));
  });
}

TEST_P(Conformance, UnusualTensorsAreTakenByTheirValues) {
  on_ranks({2}, [](const Group& world) {
    const bool first = world.rank() == 0;
    const at::Tensor matrix = values(0, 12, at::kComplexFloat).view({3, 4});
    const at::Tensor view = first ? matrix.t().contiguous().t() : at::conj_physical(matrix).conj();
    world.all_reduce(view);
    EXPECT_TRUE(same(view, matrix * 2));

    const at::Tensor gathered = at::empty({6});
    world.all_gather(gathered, at::full({}, world.rank() + 1.0).expand({3}));
    EXPECT_TRUE(same(gathered, at::tensor({1.F, 1.F, 1.F, 2.F, 2.F, 2.F})));

    const at::Tensor leaf = at::ones({3, 2}).t().requires_grad_();
    world.all_reduce(leaf);
    EXPECT_TRUE(same(leaf, at::full({6}, 2.0)));

    const c10::InferenceMode inference;
    const at::Tensor column = at::full({5, 2}, world.rank() + 1.0).select(1, 0);
    world.all_reduce_async(column).wait();
    EXPECT_TRUE(same(column, at::full({5}, 3.0)));
    // The barrier makes sure that another thread completes the receive.
    const Work work = first ? world.recv_async(column, 1) : world.barrier_async();
    first ? world.barrier() : (work.wait(), world.send(column * 2, 0));
    work.wait();
    EXPECT_TRUE(same(column, at::full({5}, first ? 6.0 : 3.0)));
  });
}

TEST_P(Conformance, AllToAllTakesUnevenSplits) {
  on_ranks({3}, [](const Group& world) {
    // Rank 0 sends nothing and rank 1 gets nothing.
    const auto rows = [](int from, int to) { return to == 1 ? 0 : from * (to + 40); };
    const auto message = [&](int from, int to) {
      return values((from * 3) + to, rows(from, to) * 2).view({rows(from, to), 2});
    };
    const int rank = world.rank();
    const at::Tensor expected = at::cat(of_all(world, [&](int r) { return message(r, rank); }));
    const at::Tensor output = at::empty_like(expected);
    world.all_to_all(output, at::cat(of_all(world, [&](int r) { return message(rank, r); })),
                     {rows(0, rank), rows(1, rank), rows(2, rank)},
                     {rows(rank, 0), rows(rank, 1), rows(rank, 2)});
    EXPECT_TRUE(same(output, expected));
  });
}

TEST_P(Conformance, AsynchronousCallsNeverBlockAndKeepTheirOrder) {
  on_ranks({2}, [](const Group& world) {
    const Group side = world.split(0);
    const at::Tensor value = at::full({1000}, world.rank() + 1.0);
    if (world.rank() == 1) {
      side.barrier();
    }
    const Work first = world.all_reduce_async(value);
    static_cast<void>(world.all_reduce_async(at::ones({50000})));
    const Work last = world.all_reduce_async(value, ReduceOp::Product);
    if (world.rank() == 0) {
      EXPECT_FALSE(first.done());
      side.barrier();
    }
    world.all_reduce(value);
    EXPECT_TRUE(first.done());
    last.wait();
    EXPECT_TRUE(same(value, at::full({1000}, 18.0)));
  });
}

TEST_P(Conformance, SplitOrdersByKeyAndGroupsRunSideBySide) {
  on_ranks({5}, [](const Group& world) {
    const int rank = world.rank();
    const Group half = world.split(rank % 2, -rank);
    const at::Tensor members = at::empty({half.size()}, at::kInt);
    half.all_gather(members, at::tensor(rank));
    EXPECT_TRUE(same(members, rank % 2 == 0 ? at::tensor({4, 2, 0}) : at::tensor({3, 1})));
    EXPECT_EQ(half.split(0).rank(), half.rank());
    EXPECT_EQ(half.split(-rank).size(), 1);

    const auto count_ranks = [](const Group& group) {
      for (int round = 0; round < 20; ++round) {
        const at::Tensor ones = at::ones({100});
        group.all_reduce(ones);
        EXPECT_EQ(ones.sum().item<int>(), 100 * group.size());
      }
    };
    const std::jthread other(count_ranks, half);
    count_ranks(world);
  });
}

TEST_P(Conformance, MessagesKeepTheirOrderWithinATagOnly) {
  on_ranks({2}, [](const Group& world) {
    const int peer = 1 - world.rank();
    const int large = (4 * GetParam().chunk_bytes) + 1;
    const std::vector<std::pair<int, int>> tags_and_counts{{7, large}, {(1 << 30) - 1, 0}, {7, 3},
                                                           {0, large}, {7, large},         {1, 1}};
    std::vector<Work> sends;
    sends.reserve(tags_and_counts.size());
    for (int i = 0; const auto& [tag, count] : tags_and_counts) {
      sends.push_back(world.send_async(noise((2 * i++) + world.rank(), count), peer, tag));
    }
    world.barrier();
    for (const int i : {5, 3, 0, 1, 2, 4}) {
      const auto [tag, count] = tags_and_counts[i];
      const at::Tensor received = at::empty({count});
      world.recv(received, peer, tag);
      EXPECT_TRUE(same(received, noise((2 * i) + peer, count))) << "message " << i;
    }
    std::ranges::for_each(sends, &Work::wait);

    const at::Tensor slots = at::zeros({20}, at::kInt);
    std::vector<Work> receives;
    receives.reserve(20);
    for (int i = 0; i < 20; ++i) {
      receives.push_back(world.recv_async(slots[i], peer));
    }
    for (int i = 0; i < 20; ++i) {
      world.send(at::tensor(i), peer);
    }
    std::ranges::for_each(receives, &Work::wait);
    EXPECT_TRUE(same(slots, at::arange(20, at::kInt)));
  });
}

TEST_P(Conformance, SixteenRanksWorkOnTwoCores) {
  const ScratchFolder folder;
  fork_ranks(GetParam().ranks(16), [&](int rank) {
    cpu_set_t cores{};
    for (const int cpu : allowed_cpus()) {
      if (CPU_COUNT(&cores) < 2) {
        CPU_SET(cpu, &cores);
      }
    }
    ASSERT_EQ(::sched_setaffinity(0, sizeof cores, &cores), 0);
    const std::string address = text("file://", folder.path().string(), "/meeting");
    const Group world = init({.address = address, .rank = rank, .world_size = 16});
    check_calls(world, 70, at::kFloat, Layout::Dense, Form::Blocking);
    check_calls(world.split(rank / 4), 70, at::kFloat, Layout::Dense, Form::Async);
  });
}

}  // namespace
}  // namespace isograd::testing

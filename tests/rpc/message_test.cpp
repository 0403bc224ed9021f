#include "rpc/message.h"

#include <ATen/ATen.h>

#include <cstring>
#include <random>

#include "base/settings.h"
#include "compat/tensor_bytes.h"
#include "support/ranks.h"

namespace isograd::rpc {
namespace {

using detail::Convert;
using testing::error_of;
using ::testing::HasSubstr;

std::string stream_of(const Values& values) {
  MessageWriter message("function", values);
  const OutgoingFrame& frame = message.frame({});
  std::string stream;
  for (const std::uint64_t number : frame.prefix()) {
    put(stream, number);
  }
  stream += frame.head;
  for (const Bytes blob : frame.blobs) {
    stream.append(reinterpret_cast<const char*>(blob.data()), blob.size());
  }
  return stream;
}

std::optional<Frame> frame_of(std::string_view stream, std::size_t piece = SIZE_MAX) {
  FrameReader reader;
  while (!stream.empty()) {
    const std::size_t count = std::min({stream.size(), reader.space().size(), piece});
    std::memcpy(reader.space().data(), stream.data(), count);
    stream.remove_prefix(count);
    if (auto frame = reader.advance(count)) {
      return frame;
    }
  }
  return std::nullopt;
}

Values values_of(Frame frame, std::vector<at::Tensor>* all = nullptr) {
  MessageReader reader(frame);
  reader.take_references();
  const std::vector<at::Tensor> tensors = reader.take_tensors({});
  if (all != nullptr) {
    *all = tensors;
  }
  return reader.take_values({}, tensors);
}

template <typename T>
T round_trip(const T& value) {
  return Convert::from_value<T>(values_of(*frame_of(stream_of(Convert::to_values(value)), 3))[0]);
}

c10::IValue nested(int levels) {
  c10::IValue value = 1;
  for (int level = 0; level < levels; ++level) {
    value = c10::ivalue::Tuple::create(Values{value});
  }
  return value;
}

TEST(Message, KeepsPlainValues) {
  using Table = std::map<std::string, std::vector<std::optional<std::pair<int, double>>>>;
  const Table table{{"", {}}, {std::string("a\0\xff", 3), {std::nullopt, std::pair(-7, 0.1)}}};
  EXPECT_EQ(round_trip(table), table);
  const std::tuple extremes(true, INT64_MIN, std::uint8_t{255}, std::vector{false, true});
  EXPECT_EQ(round_trip(extremes), extremes);
}

TEST(Message, KeepsTensorsOfAnyDtypeAndLayout) {
  const at::Tensor grid = at::arange(24.0).view({1, 2, 3, 4});
  const at::Tensor last = grid.contiguous(at::MemoryFormat::ChannelsLast);
  const at::Tensor complex = at::complex(grid, grid + 1);
  for (const at::Tensor& tensor :
       {grid, last, grid.transpose(1, 3), grid.select(3, 1), grid.select(1, 1),
        grid.expand({3, 2, 3, 4}), grid.narrow(2, 0, 0), grid.sum(), grid.gt(7),
        grid.to(at::kBFloat16), grid.to(at::kByte), complex.conj(), at::imag(complex.conj())}) {
    const at::Tensor copy = round_trip(tensor);
    EXPECT_EQ(copy.dtype(), tensor.dtype());
    EXPECT_TRUE(copy.equal(tensor)) << tensor.sizes();
  }
  EXPECT_EQ(round_trip(last).strides(), last.strides());
  EXPECT_FALSE(round_trip(at::Tensor()).defined());
  EXPECT_TRUE(round_trip(grid.clone().requires_grad_()).requires_grad());

  const at::Tensor sparse = round_trip(grid.to_sparse(2));
  EXPECT_TRUE(sparse.is_coalesced());
  EXPECT_TRUE(sparse.to_dense().equal(grid));
}

TEST(Message, SendsATensorOnceAndFromWhereItLies) {
  const at::Tensor tensor = at::arange(6.0).view({2, 3}).t();
  MessageWriter message("", {tensor, tensor});
  ASSERT_EQ(message.frame({}).blobs.size(), 1U);
  EXPECT_EQ(message.frame({}).blobs[0].data(), tensor.const_data_ptr());
  const auto [first, second] = round_trip(std::pair(tensor, tensor));
  EXPECT_TRUE(first.is_same(second));
}

TEST(Message, RefusesWhatCannotTravel) {
  struct Local {};
  const auto refusal = [](const c10::IValue& value) {
    return error_of<UsageError>([&] { stream_of({value}); });
  };
  EXPECT_THAT(refusal(Convert::to_value(Local())), HasSubstr("Local cannot travel"));
  EXPECT_THAT(refusal(at::empty({2}, at::kMeta)), HasSubstr("takes dense tensors with values"));
  EXPECT_THAT(refusal(nested(kNestingLimit + 1)), HasSubstr("nested more than 64"));
  EXPECT_EQ(values_of(*frame_of(stream_of({nested(kNestingLimit)}))).size(), 1U);
  EXPECT_THAT(error_of<UsageError>([] { Convert::from_value<std::uint8_t>(256); }),
              HasSubstr("an int in its type's range, but got 256"));
}

TEST(Message, IsRefusedBeyondALimitBeforeAnythingIsAllocated) {
  const auto refusal = [](std::initializer_list<std::uint64_t> prefix) {
    std::string stream;
    for (const std::uint64_t number : prefix) {
      put(stream, number);
    }
    return error_of<UsageError>([&] { frame_of(stream); });
  };
  EXPECT_THAT(refusal({kHeadLimit + 1, 0}), HasSubstr("bytes outside its tensors"));
  EXPECT_THAT(refusal({8, kBlobCountLimit + 1}), HasSubstr("1048577 tensors"));
  EXPECT_THAT(refusal({8, 2, kFrameLimit / 2, kFrameLimit / 2}), HasSubstr("the limit is"));
  EXPECT_THAT(refusal({8, 2, UINT64_MAX, 1}), HasSubstr("bytes in one tensor"));
}

TEST(Message, IsRefusedIfNestedTooDeeply) {
  // Repeats the bytes that open one level.
  Frame frame = *frame_of(stream_of({nested(1)}));
  const std::size_t level = frame.head.size() - stream_of({nested(0)}).size() + 16;
  const std::size_t start = frame.head.size() - 9 - level;
  const std::string opening = frame.head.substr(start, level);
  std::string openings;
  for (int count = 0; count < 100000; ++count) {
    openings += opening;
  }
  frame.head.insert(start, openings);
  EXPECT_THAT(error_of<Error>([&] { values_of(std::move(frame)); }),
              HasSubstr("nested too deeply"));
}

TEST(Message, SurvivesRandomDamage) {
  const at::Tensor grid = at::arange(12.0).view({3, 4});
  const std::string whole = stream_of(Convert::to_values(
      std::map<std::string, std::vector<at::Tensor>>{{"key", {grid, grid.t(), grid.to_sparse()}}},
      std::tuple(1, 2.0, true, "text", at::empty({0, 2}), grid.clone().requires_grad_()),
      Pickle{"bytes", {grid.to(at::kLong)}}));
  const std::vector<std::uint64_t> edges{0,         1,          2,          3,         64,
                                         INT32_MAX, 1ULL << 61, 1ULL << 62, INT64_MAX, UINT64_MAX};
  const int rounds = std::stoi(variable("ISOGRAD_FUZZ_ROUNDS").value_or("3000"));
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed)
  int accepted = 0;
  for (int round = 0; round < rounds; ++round) {
    Frame frame = *frame_of(whole);
    std::string& head = frame.head;
    for (auto edits = 1 + (random() % 3); edits > 0 && head.size() > 8; --edits) {
      const std::size_t place = random() % (head.size() - 8);
      const std::uint64_t kind = random() % 8;
      if (kind < 4) {
        head[place] = static_cast<char>(random() % (kind < 2 ? 16 : 256));
      } else if (kind < 6) {
        std::memcpy(&head[place], &edges[random() % edges.size()], 8);
      } else {
        head.replace(place, random() % 9, head.substr(random() % head.size(), random() % 24));
      }
    }
    std::vector<at::Tensor> tensors;
    try {
      values_of(std::move(frame), &tensors);
      ++accepted;
    } catch (const Error&) {       // NOLINT(bugprone-empty-catch)
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
    }
    for (const at::Tensor& tensor : tensors) {
      const at::Tensor dense = tensor.is_sparse() ? tensor._values() : tensor;
      ASSERT_LE(bytes_spanned(dense.sizes(), dense.strides(), dense.itemsize()),
                dense.storage().nbytes())
          << "round " << round;
    }
  }
  // Both outcomes are common, so the damage reaches all parts of the decoder.
  EXPECT_GT(accepted, rounds / 100);
  EXPECT_LT(accepted, rounds / 2);
}

}  // namespace
}  // namespace isograd::rpc

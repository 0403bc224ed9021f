#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <cstring>

#include "comm/shm/all_reduce.h"
#include "comm/shm/arena.h"
#include "comm/shm/lockstep.h"
#include "comm/shm/piecewise.h"
#include "comm/shm/shm.h"

namespace isograd {
namespace {

std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<std::byte*>(tensor.data_ptr());
}

std::vector<ByteRange> ranges_of(Counts counts, std::size_t element_bytes) {
  std::vector<ByteRange> parts;
  std::size_t start = 0;
  for (const std::int64_t count : counts) {
    parts.push_back({start, count * element_bytes});
    start += parts.back().bytes;
  }
  return parts;
}

class ShmTransport final : public Transport {
 public:
  explicit ShmTransport(std::shared_ptr<ShmSegment> segment)
      : ranks_(std::move(segment)), piecewise_(ranks_) {}

  [[nodiscard]] std::string_view name() const override { return "shm"; }

  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) override {
    const std::size_t bytes = count * c10::elementSize(dtype);
    void* data = Arena(ranks_.heap(), Arena::footprint(bytes)).allocate(bytes);
    // Ordinary memory passes through staging instead.
    return data != nullptr ? at::from_blob(data, {count}, release_shared, dtype)
                           : at::empty({count}, dtype);
  }

  PiecewiseTransport* piecewise() override { return &piecewise_; }
  NonFiniteDetector* detector() override { return &ranks_.detector(); }

  void barrier(const CollectiveCall& call) override { ranks_.arrive_and_wait(call); }

  void broadcast(const CollectiveCall& call, const at::Tensor& data) override {
    const ByteRange whole{0, data.nbytes()};
    const int root = call.signature.root;
    for (std::size_t round = 0; round < rounds_for(whole.bytes, ranks_.chunk()); ++round) {
      const ByteRange slice = whole.slice(round, ranks_.chunk());
      if (ranks_.rank() == root) {
        copy_bytes(ranks_.outgoing().staging(), bytes_of(data) + slice.start, slice.bytes);
      }
      ranks_.arrive_and_wait(call);
      if (ranks_.rank() != root) {
        copy_bytes(bytes_of(data) + slice.start, ranks_.incoming(root).staging(), slice.bytes);
      }
    }
  }

  void all_gather(const CollectiveCall& call, const at::Tensor& output,
                  const at::Tensor& input) override {
    std::vector<ByteSpans> parts;
    parts.reserve(ranks_.size());
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      parts.push_back({{bytes_of(output) + (rank * input.nbytes()), input.nbytes()}});
    }
    piecewise_.gather_parts(call, parts, {{bytes_of(input), input.nbytes()}}, nullptr);
    copy_bytes(parts[ranks_.rank()].front().data, bytes_of(input), input.nbytes());
  }

  void all_reduce(const CollectiveCall& call, const at::Tensor& data,
                  Reduction reduction) override {
    shm_all_reduce(ranks_, call, {bytes_of(data), data.nbytes()}, reduction);
  }

  void reduce_scatter(const CollectiveCall& call, const at::Tensor& output, const at::Tensor& input,
                      Counts counts, Reduction reduction) override {
    std::vector<ByteSpans> parts;
    for (const ByteRange part : ranges_of(counts, input.element_size())) {
      parts.push_back({{bytes_of(input) + part.start, part.bytes}});
    }
    piecewise_.reduce_parts(call, {{bytes_of(output), parts[ranks_.rank()].front().bytes}}, parts,
                            reduction);
  }

  void all_to_all(const CollectiveCall& call, const at::Tensor& output, const at::Tensor& input,
                  Counts output_counts, Counts input_counts) override {
    const int self = ranks_.rank();
    const std::size_t element_bytes = c10::elementSize(call.signature.dtype);
    std::memcpy(ranks_.outgoing().staging(), input_counts.data(), input_counts.size_bytes());
    ranks_.arrive_and_wait(call);
    std::int64_t longest = 0;
    for (int rank = 0; rank < ranks_.size(); ++rank) {
      const Counts sent(reinterpret_cast<const std::int64_t*>(ranks_.incoming(rank).staging()),
                        ranks_.size());
      check_count(ranks_.info(), call, rank, sent[self], output_counts[rank]);
      longest = std::max(longest, std::ranges::max(sent));
    }

    const std::vector<ByteRange> sent = ranges_of(input_counts, element_bytes);
    const std::vector<ByteRange> received = ranges_of(output_counts, element_bytes);
    const std::size_t length = ranks_.share();
    for (std::size_t round = 0; round < rounds_for(longest * element_bytes, length); ++round) {
      ranks_.write_shares(bytes_of(input), sent, round);
      ranks_.arrive_and_wait(call);
      for (int rank = 0; rank < ranks_.size(); ++rank) {
        const ByteRange slice = received[rank].slice(round, length);
        copy_bytes(bytes_of(output) + slice.start,
                   rank == self ? bytes_of(input) + sent[rank].slice(round, length).start
                                : ranks_.incoming(rank).staging() + (self * length),
                   slice.bytes);
      }
    }
  }

 private:
  Lockstep ranks_;
  ShmPiecewise piecewise_;
};

}  // namespace

std::unique_ptr<Transport> make_shm_transport(std::shared_ptr<ShmSegment> segment) {
  return std::make_unique<ShmTransport>(std::move(segment));
}

}  // namespace isograd

// A collective is a series of barriers. Before each, every rank fills its slot. It then publishes
// the slot, and waits until all have published. The two slots alternate: a rank that has passed
// barrier b knows that all have finished reading the slots of barrier b - 1, so it may fill that
// slot again for barrier b + 1.

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <isograd/error.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>

#include "comm/non_finite.h"
#include "comm/shm/cursor.h"
#include "comm/shm/shm.h"
#include "job/job.h"
#include "job/wait.h"
#include "trace/span.h"

namespace isograd {
namespace {

/// Up to this size, every rank reads all of the others' data, because dividing the work would cost
/// another barrier.
constexpr std::size_t kOneBarrierBytes = std::size_t{32} << 10;

/// From this size on, a result would leave the cache before it is read, so it is written with
/// non-temporal stores.
constexpr std::size_t kUncachedBytes = std::size_t{12} << 20;

std::byte* bytes_of(const at::Tensor& tensor) {
  return static_cast<std::byte*>(tensor.data_ptr());
}

/// Unlike `memcpy`, accepts the null pointer of an empty tensor.
void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes != 0) {
    std::memcpy(to, from, bytes);
  }
}

/// A range of bytes.
struct ByteRange {
  std::size_t start = 0;
  std::size_t bytes = 0;

  /// The `index`th slice of `length` bytes, which is short or empty at the end.
  [[nodiscard]] ByteRange slice(std::size_t index, std::size_t length) const {
    const std::size_t skipped = std::min(index * length, bytes);
    return {start + skipped, std::min(length, bytes - skipped)};
  }
  /// One of `ranks` shares, cut at cache lines.
  [[nodiscard]] ByteRange share(int rank, int ranks) const {
    const std::size_t lines = (bytes + ShmSegment::kLine - 1) / ShmSegment::kLine;
    return slice(rank, (lines + ranks - 1) / ranks * ShmSegment::kLine);
  }
};

std::vector<ByteRange> ranges_of(Counts counts, std::size_t element_bytes) {
  std::vector<ByteRange> parts;
  std::size_t start = 0;
  for (const std::int64_t count : counts) {
    parts.push_back({start, count * element_bytes});
    start += parts.back().bytes;
  }
  return parts;
}

/// How many slices of `length` make up `bytes`. At least one, so that an empty call compares
/// signatures too.
std::size_t rounds_for(std::size_t bytes, std::size_t length) {
  return std::max<std::size_t>((bytes + length - 1) / length, 1);
}

class ShmTransport final : public Transport, PiecewiseTransport {
 public:
  explicit ShmTransport(std::shared_ptr<ShmSegment> segment)
      : segment_(std::move(segment)),
        info_(segment_->info()),
        rank_(info_.rank),
        size_(info_.size()),
        chunk_(segment_->chunk_bytes()),
        signatures_(size_),
        terms_(size_),
        peer_mappings_(size_) {}

  [[nodiscard]] std::string_view name() const override { return "shm"; }

  at::Tensor allocate(std::int64_t count, at::ScalarType dtype) override {
    const std::shared_ptr<Heap>& heap = segment_->host().heap();
    std::shared_ptr<Mapping> block;
    try {
      block = std::make_shared<Mapping>(heap->allocate(count * c10::elementSize(dtype)));
    } catch (const Error&) {
      return at::empty({count}, dtype);  // It passes through staging instead.
    }
    return at::from_blob(
        block->data(), {count}, [heap, block](void*) { heap->free(std::move(*block)); }, dtype);
  }

  PiecewiseTransport* piecewise() override { return this; }
  NonFiniteDetector* detector() override { return &detector_; }

  void barrier(const CollectiveCall& call) override { arrive_and_wait(call); }

  void broadcast(const CollectiveCall& call, const at::Tensor& data) override {
    const ByteRange whole{0, data.nbytes()};
    const int root = call.signature.root;
    for (std::size_t round = 0; round < rounds_for(whole.bytes, chunk_); ++round) {
      const ByteRange slice = whole.slice(round, chunk_);
      if (rank_ == root) {
        copy_bytes(outgoing(), bytes_of(data) + slice.start, slice.bytes);
      }
      arrive_and_wait(call);
      if (rank_ != root) {
        copy_bytes(bytes_of(data) + slice.start, incoming(root), slice.bytes);
      }
    }
  }

  void all_gather(const CollectiveCall& call, const at::Tensor& output,
                  const at::Tensor& input) override {
    std::vector<ByteSpans> parts;
    parts.reserve(size_);
    for (int rank = 0; rank < size_; ++rank) {
      parts.push_back({{bytes_of(output) + (rank * input.nbytes()), input.nbytes()}});
    }
    gather_parts(call, parts, {{bytes_of(input), input.nbytes()}}, nullptr);
    copy_bytes(parts[rank_].front().data, bytes_of(input), input.nbytes());
  }

  void gather_parts(const CollectiveCall& call, std::span<const ByteSpans> parts,
                    const ByteSpans& own, const Producer& produce) override {
    std::vector<Cursor> outputs(parts.begin(), parts.end());
    Cursor input(own);
    const std::size_t longest = longest_of(parts);
    const std::size_t rounds = rounds_for(longest, chunk_);
    for (std::size_t round = 1; round <= rounds; ++round) {
      if (produce) {
        produce(static_cast<std::int64_t>(round * chunk_ / c10::elementSize(call.signature.dtype)));
      }
      input.copy_to(outgoing(), chunk_);
      arrive_and_wait(call);
      for (int distance = 1; distance < size_; ++distance) {
        const int rank = (rank_ + distance) % size_;
        outputs[rank].advance(chunk_, [&](ByteSpan slice, std::size_t offset) {
          if (slice.data != nullptr && longest * size_ >= kUncachedBytes) {
            copy_non_temporal(slice.data, incoming(rank) + offset, slice.bytes);
          } else if (slice.data != nullptr) {
            std::memcpy(slice.data, incoming(rank) + offset, slice.bytes);
          }
        });
      }
    }
  }

  void all_reduce(const CollectiveCall& call, const at::Tensor& data,
                  Reduction reduction) override {
    const ByteRange whole{0, data.nbytes()};
    if (whole.bytes <= std::min(chunk_, 2 * kOneBarrierBytes / size_)) {
      copy_bytes(outgoing(), bytes_of(data), whole.bytes);
      arrive_and_wait(call);
      reduce(call, reduction, bytes_of(data), whole.bytes,
             [&](int rank) { return rank == rank_ ? bytes_of(data) : incoming(rank); });
      return;
    }
    segment_->slot(rank_, barrier_number_ + 1).location =
        segment_->host().heap()->locate(bytes_of(data), whole.bytes).value_or(Location{});
    arrive_and_wait(call);
    if (const auto tensors = shared_tensors(bytes_of(data)); !tensors.empty()) {
      all_reduce_in_place(call, tensors, whole, reduction);
    } else {
      all_reduce_staged(call, bytes_of(data), whole, reduction);
    }
  }

  void reduce_scatter(const CollectiveCall& call, const at::Tensor& output, const at::Tensor& input,
                      Counts counts, Reduction reduction) override {
    std::vector<ByteSpans> parts;
    for (const ByteRange part : ranges_of(counts, input.element_size())) {
      parts.push_back({{bytes_of(input) + part.start, part.bytes}});
    }
    reduce_parts(call, {{bytes_of(output), parts[rank_].front().bytes}}, parts, reduction);
  }

  void reduce_parts(const CollectiveCall& call, const ByteSpans& own,
                    std::span<const ByteSpans> parts, Reduction reduction) override {
    std::vector<Cursor> inputs(parts.begin(), parts.end());
    Cursor output(own);
    const std::size_t length = chunk_ / size_;
    const std::size_t longest = longest_of(parts);
    for (std::size_t round = rounds_for(longest, length); round > 0; --round) {
      for (int rank = 0; rank < size_; ++rank) {
        if (rank != rank_) {
          inputs[rank].copy_to(outgoing() + (rank * length), length);
        }
      }
      arrive_and_wait(call);
      output.advance(length, [&](ByteSpan slice, std::size_t offset) {
        const std::size_t place = (rank_ * length) + offset;
        const std::byte* term = inputs[rank_].take(slice.bytes).data;
        if (term == nullptr) {
          // No peer reads this rank's own share of its slot.
          term = static_cast<std::byte*>(std::memset(incoming(rank_) + place, 0, slice.bytes));
        }
        const auto term_of = [&](int rank) {
          return rank == rank_ ? term : incoming(rank) + place;
        };
        if (slice.data != nullptr && longest * size_ >= kUncachedBytes) {
          reduce_non_temporal(call, reduction, slice, term_of);
        } else if (slice.data != nullptr) {
          reduce(call, reduction, slice.data, slice.bytes, term_of);
        }
      });
    }
  }

  void all_to_all(const CollectiveCall& call, const at::Tensor& output, const at::Tensor& input,
                  Counts output_counts, Counts input_counts) override {
    const std::size_t element_bytes = c10::elementSize(call.signature.dtype);
    std::memcpy(outgoing(), input_counts.data(), input_counts.size_bytes());
    arrive_and_wait(call);
    std::int64_t longest = 0;
    for (int rank = 0; rank < size_; ++rank) {
      const Counts sent(reinterpret_cast<const std::int64_t*>(incoming(rank)), size_);
      check_count(info_, call, rank, sent[rank_], output_counts[rank]);
      longest = std::max(longest, std::ranges::max(sent));
    }

    const std::vector<ByteRange> sent = ranges_of(input_counts, element_bytes);
    const std::vector<ByteRange> received = ranges_of(output_counts, element_bytes);
    const std::size_t length = chunk_ / size_;
    for (std::size_t round = 0; round < rounds_for(longest * element_bytes, length); ++round) {
      write_shares(bytes_of(input), sent, round);
      arrive_and_wait(call);
      for (int rank = 0; rank < size_; ++rank) {
        const ByteRange slice = received[rank].slice(round, length);
        copy_bytes(bytes_of(output) + slice.start,
                   rank == rank_ ? bytes_of(input) + sent[rank].slice(round, length).start
                                 : incoming(rank) + (rank_ * length),
                   slice.bytes);
      }
    }
  }

 private:
  /// A peer's blocks that this rank has mapped, by offset.
  struct PeerMappings {
    std::uint64_t frees = 0;
    std::map<std::uint64_t, Mapping> blocks;
  };

  /// This rank's staging area, which the next barrier publishes.
  std::byte* outgoing() { return segment_->slot(rank_, barrier_number_ + 1).staging(); }
  /// What `rank` published at the last barrier.
  std::byte* incoming(int rank) { return segment_->slot(rank, barrier_number_).staging(); }
  bool has_arrived(int rank) {
    return segment_->slot(rank, barrier_number_).barrier_number.load() >= barrier_number_;
  }

  void arrive_and_wait(const CollectiveCall& call) {
    ShmSegment::Slot& own = segment_->slot(rank_, ++barrier_number_);
    own.signature = call.signature;
    own.barrier_number.store(barrier_number_);

    int awaited = 0;
    const auto all_arrived = [&] {
      while (awaited < size_ && has_arrived(awaited)) {
        ++awaited;
      }
      return awaited == size_;
    };
    // The last rank to arrive is sure to see all the others, so only such a rank wakes them.
    if (all_arrived()) {
      for (const int member : info_.members) {
        segment_->host().wake(member);
      }
    } else if (const Span span(Activity::Wait, "wait"); !segment_->host().spin(all_arrived)) {
      Wait wait(*info_.job, info_.timeout, [&] { return info_.wait_target(call); });
      while (!segment_->host().sleep(all_arrived)) {
        wait.check(late_ranks(call));
      }
    }
    for (int rank = 0; rank < size_; ++rank) {
      signatures_[rank] = segment_->slot(rank, barrier_number_).signature;
    }
    check_signatures(info_, call, signatures_);
  }

  /// The ranks of the job that have not reached the current barrier. Fails the job if one of them
  /// has gone.
  std::vector<int> late_ranks(const CollectiveCall& call) {
    // In a layered transport, the leader may have failed because another host fell silent, and its
    // message may never arrive.
    for (const int member :
         info_.parent ? std::span(info_.parent->members) : std::span<const int>()) {
      if (info_.job->status().presence(member) == Presence::Silent) {
        info_.job->fail_without(member, call.name());
      }
    }
    std::vector<int> late;
    for (int rank = 0; rank < size_; ++rank) {
      // Read in this order, because a rank may reach its last barrier and go at once.
      const bool gone = segment_->has_gone(rank);
      if (!has_arrived(rank)) {
        if (gone) {
          info_.job->fail_without(info_.members[rank], call.name());
        }
        late.push_back(info_.members[rank]);
      }
    }
    return late;
  }

  template <typename TermOf>
  void reduce(const CollectiveCall& call, Reduction reduction, std::byte* out, std::size_t bytes,
              TermOf term_of) {
    for (int rank = 0; rank < size_; ++rank) {
      terms_[rank] = term_of(rank);
    }
    const at::ScalarType dtype = call.signature.dtype;
    detector_.reduce(terms_, out, bytes / c10::elementSize(dtype), dtype, reduction);
  }

  template <typename TermOf>
  void reduce_non_temporal(const CollectiveCall& call, Reduction reduction, ByteSpan out,
                           TermOf term_of) {
    alignas(ShmSegment::kLine) std::array<std::byte, 8192> block;
    for (std::size_t done = 0; done < out.bytes; done += block.size()) {
      const std::size_t bytes = std::min(block.size(), out.bytes - done);
      reduce(call, reduction, block.data(), bytes, [&](int rank) { return term_of(rank) + done; });
      copy_non_temporal(out.data + done, block.data(), bytes);
    }
  }

  /// Copies one round of the data for each other rank into that rank's share of this rank's slot.
  void write_shares(const std::byte* input, const std::vector<ByteRange>& parts,
                    std::size_t round) {
    const std::size_t length = chunk_ / size_;
    for (int rank = 0; rank < size_; ++rank) {
      if (rank != rank_) {
        const ByteRange slice = parts[rank].slice(round, length);
        copy_bytes(outgoing() + (rank * length), input + slice.start, slice.bytes);
      }
    }
  }

  /// A pipelined reduce-scatter and all-gather, with one barrier for each chunk. A slot carries
  /// this rank's reduced share of one chunk, and its terms for the other ranks' shares of the next.
  void all_reduce_staged(const CollectiveCall& call, std::byte* data, ByteRange whole,
                         Reduction reduction) {
    const std::size_t length = chunk_ / size_;
    std::vector<ByteRange> shares(size_);
    for (int rank = 0; rank < size_; ++rank) {
      shares[rank] = whole.share(rank, size_);
    }
    const std::size_t last = rounds_for(shares[0].bytes, length);
    for (std::size_t round = 0; round <= last; ++round) {
      write_shares(data, shares, round);
      arrive_and_wait(call);
      const ByteRange own = shares[rank_].slice(round, length);
      reduce(call, reduction, data + own.start, own.bytes, [&](int rank) {
        return rank == rank_ ? data + own.start : incoming(rank) + (rank_ * length);
      });
      copy_bytes(outgoing() + (rank_ * length), data + own.start, own.bytes);
      for (int rank = 0; rank < size_ && round > 0; ++rank) {
        if (rank != rank_) {
          const ByteRange slice = shares[rank].slice(round - 1, length);
          copy_bytes(data + slice.start, incoming(rank) + (rank * length), slice.bytes);
        }
      }
    }
  }

  /// Maps every rank's tensor, after a barrier that published their locations. Empty unless all of
  /// them lie in shared memory.
  std::vector<std::byte*> shared_tensors(std::byte* own) {
    for (int rank = 0; rank < size_; ++rank) {
      if (segment_->slot(rank, barrier_number_).location.block.bytes == 0) {
        return {};
      }
    }
    std::vector<std::byte*> tensors(size_, own);
    for (int rank = 0; rank < size_; ++rank) {
      if (rank == rank_) {
        continue;
      }
      const Location location = segment_->slot(rank, barrier_number_).location;
      PeerMappings& mappings = peer_mappings_[rank];
      if (std::exchange(mappings.frees, location.frees) != location.frees) {
        mappings.blocks.clear();
      }
      Mapping& block = mappings.blocks[location.block.offset];
      if (!block) {
        block = segment_->host().map(info_.members[rank], location.block);
      }
      tensors[rank] = block.data() + location.start;
    }
    return tensors;
  }

  /// Each rank reduces its share of a chunk into its own tensor, and then copies the other shares
  /// from their owners while they are still in cache.
  void all_reduce_in_place(const CollectiveCall& call, const std::vector<std::byte*>& tensors,
                           ByteRange whole, Reduction reduction) {
    std::byte* data = tensors[rank_];
    const std::size_t length = chunk_ * size_;
    try {
      for (std::size_t round = 0; round < rounds_for(whole.bytes, length); ++round) {
        const ByteRange chunk = whole.slice(round, length);
        const ByteRange own = chunk.share(rank_, size_);
        reduce(call, reduction, data + own.start, own.bytes,
               [&](int rank) { return tensors[rank] + own.start; });
        arrive_and_wait(call);
        for (int distance = 1; distance < size_; ++distance) {
          const int rank = (rank_ + distance) % size_;
          const ByteRange share = chunk.share(rank, size_);
          copy_bytes(data + share.start, tensors[rank] + share.start, share.bytes);
        }
      }
      arrive_and_wait(call);  // The caller may write to its tensor only when nobody reads it.
    } catch (...) {
      segment_->mark_broken();
      throw;
    }
    for (int rank = 0; rank < size_; ++rank) {
      if (segment_->is_broken(rank)) {
        info_.job->fail_without(info_.members[rank], call.name());
      }
    }
  }

  const std::shared_ptr<ShmSegment> segment_;
  const GroupInfo& info_;
  const int rank_;
  const int size_;
  const std::size_t chunk_;
  std::uint64_t barrier_number_ = 0;
  std::vector<Signature> signatures_;
  std::vector<const std::byte*> terms_;
  std::vector<PeerMappings> peer_mappings_;
  NonFiniteDetector detector_;
};

}  // namespace

std::unique_ptr<Transport> make_shm_transport(std::shared_ptr<ShmSegment> segment) {
  return std::make_unique<ShmTransport>(std::move(segment));
}

}  // namespace isograd

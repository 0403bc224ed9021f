#pragma once

// A collective is a series of barriers. Before each, every rank fills its slot. It then publishes
// the slot, and waits until all have published. The two slots alternate: a rank that has passed
// barrier b knows that all have finished reading the slots of barrier b - 1, so it may fill that
// slot again for barrier b + 1.

#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <memory>
#include <span>
#include <vector>

#include "comm/non_finite.h"
#include "comm/shm/byte_range.h"
#include "comm/shm/segment.h"

namespace isograd {

/// One rank's side of those barriers, and its view of the other ranks' memory.
class Lockstep {
 public:
  explicit Lockstep(std::shared_ptr<ShmSegment> segment);

  [[nodiscard]] const GroupInfo& info() const { return segment_->info(); }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  /// The size of a staging area, and of one rank's share of it.
  [[nodiscard]] std::size_t chunk() const { return segment_->chunk_bytes(); }
  [[nodiscard]] std::size_t share() const { return chunk() / size_; }
  [[nodiscard]] const std::shared_ptr<Heap>& heap() const { return segment_->host().heap(); }
  [[nodiscard]] NonFiniteDetector& detector() { return detector_; }

  /// This rank's slot, which the next barrier publishes.
  ShmSegment::Slot& outgoing() { return segment_->slot(rank_, barrier_number_ + 1); }
  /// What `rank` published at the last barrier.
  ShmSegment::Slot& incoming(int rank) { return segment_->slot(rank, barrier_number_); }
  /// Fails the job if the ranks' calls differ.
  void arrive_and_wait(const CollectiveCall& call);
  /// Copies one round of each other rank's range of `input` into that rank's share of the slot.
  void write_shares(const std::byte* input, std::span<const ByteRange> ranges, std::size_t round);

  /// The address of bytes that `rank` has located. Mapping more of its heap moves all of them, so
  /// call `map` for every location first.
  void map(int rank, const Location& location);
  [[nodiscard]] const std::byte* address_of(int rank, const Location& location) const {
    return heaps_[rank].data() + location.offset;
  }
  /// Runs the part of a call in which the ranks may read each other's tensors. It must end with a
  /// barrier, because a caller may change its tensors only when nobody reads them.
  void read_in_place(const CollectiveCall& call, c10::function_ref<void()> barriers);

  /// Reduces `bytes` from each `term_of(rank)` into `out`. Thread-safe.
  template <typename TermOf>
  void reduce(const CollectiveCall& call, Reduction reduction, std::byte* out, std::size_t bytes,
              TermOf term_of) {
    c10::SmallVector<const std::byte*, 16> terms;
    if (reduction.adds_to_output) {
      terms.push_back(out);
    }
    for (int rank = 0; rank < size_; ++rank) {
      terms.push_back(term_of(rank));
    }
    const at::ScalarType dtype = call.signature.dtype;
    detector_.reduce({terms.data(), terms.size()}, out, bytes / c10::elementSize(dtype), dtype,
                     reduction);
  }

 private:
  bool has_arrived(int rank) { return incoming(rank).barrier_number.load() >= barrier_number_; }
  std::vector<int> late_ranks(const CollectiveCall& call);

  const std::shared_ptr<ShmSegment> segment_;
  const int rank_;
  const int size_;
  std::uint64_t barrier_number_ = 0;
  std::vector<Signature> signatures_;
  /// The peers' files, from their start. Only the pages that this rank reads get mapped.
  std::vector<Mapping> heaps_;
  NonFiniteDetector detector_;
};

/// Divides `bytes` among LibTorch's threads, in ranges that start on cache lines. A background
/// thread does all of it alone, since the program is using the others.
void on_all_threads(std::size_t bytes, c10::function_ref<void(ByteRange)> work);

}  // namespace isograd

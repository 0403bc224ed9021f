#include "comm/shm/lockstep.h"

#include <ATen/Parallel.h>

#include "job/job.h"
#include "job/wait.h"
#include "trace/span.h"

namespace isograd {

Lockstep::Lockstep(std::shared_ptr<ShmSegment> segment)
    : segment_(std::move(segment)),
      rank_(info().rank),
      size_(info().size()),
      signatures_(size_),
      heaps_(size_) {}

void Lockstep::arrive_and_wait(const CollectiveCall& call) {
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
    for (const int member : info().members) {
      segment_->host().wake(member);
    }
  } else if (const Span span(Activity::Wait, "wait"); !segment_->host().spin(all_arrived)) {
    Wait wait(*info().job, info().timeout.get(), [&] { return info().wait_target(call); });
    while (!segment_->host().sleep(all_arrived)) {
      wait.check(late_ranks(call));
    }
  }
  for (int rank = 0; rank < size_; ++rank) {
    signatures_[rank] = incoming(rank).signature;
  }
  check_signatures(info(), call, signatures_);
}

/// The ranks of the job that have not reached the current barrier. Fails the job if one of them
/// has gone.
std::vector<int> Lockstep::late_ranks(const CollectiveCall& call) {
  // In a layered transport, the leader may have failed because another host fell silent, and its
  // message may never arrive.
  for (const int member :
       info().parent ? std::span(info().parent->members) : std::span<const int>()) {
    if (info().job->status().presence(member) == Presence::Silent) {
      info().job->fail_without(member, call.name());
    }
  }
  std::vector<int> late;
  for (int rank = 0; rank < size_; ++rank) {
    // Read in this order, because a rank may reach its last barrier and go at once.
    const bool gone = segment_->has_gone(rank);
    if (!has_arrived(rank)) {
      if (gone) {
        info().job->fail_without(info().members[rank], call.name());
      }
      late.push_back(info().members[rank]);
    }
  }
  return late;
}

void Lockstep::write_shares(const std::byte* input, std::span<const ByteRange> ranges,
                            std::size_t round) {
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_) {
      const ByteRange slice = ranges[rank].slice(round, share());
      copy_bytes(outgoing().staging() + (rank * share()), input + slice.start, slice.bytes);
    }
  }
}

void Lockstep::map(int rank, const Location& location) {
  Mapping& heap = heaps_[rank];
  if (location.offset + location.bytes <= heap.extent().bytes) {
    return;
  }
  const std::size_t bytes = round_up(location.offset + location.bytes, page_bytes());
  if (heap) {
    heap.grow(bytes);
  } else {
    heap = segment_->host().map(info().members[rank], {0, bytes}, Mapping::Paging::AtFirstUse);
  }
}

void Lockstep::read_in_place(const CollectiveCall& call, c10::function_ref<void()> barriers) {
  try {
    barriers();
  } catch (...) {
    segment_->mark_broken();
    throw;
  }
  for (int rank = 0; rank < size_; ++rank) {
    if (segment_->is_broken(rank)) {
      info().job->fail_without(info().members[rank], call.name());
    }
  }
}

void on_all_threads(std::size_t bytes, c10::function_ref<void(ByteRange)> work) {
  constexpr std::size_t kGrain = std::size_t{128} << 10;
  if (bytes < 2 * kGrain || Wait::on_background_thread()) {
    work({0, bytes});
    return;
  }
  const auto grains = static_cast<std::int64_t>(rounds_for(bytes, kGrain));
  at::parallel_for(0, grains, 1, [&](std::size_t first, std::size_t end) {
    work({first * kGrain, std::min(end * kGrain, bytes) - (first * kGrain)});
  });
}

}  // namespace isograd

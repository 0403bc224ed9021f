#include "comm/shm/segment.h"

#include <isograd/error.h>

#include <algorithm>
#include <map>

#include "job/job.h"

namespace isograd {
namespace {

/// The start of a rank's block.
struct alignas(ShmSegment::kLine) BlockState {
  /// `open_mark` until the rank closes the segment. No later use of the memory can pass for that.
  std::atomic<std::uint64_t> mark;
  std::atomic<bool> broken;
};

std::uint64_t open_mark(const GroupInfo& info) {
  return std::hash<std::string>()(info.id) | 1U;
}

BlockState& state_of(const Mapping& block) {
  return *reinterpret_cast<BlockState*>(block.data());
}

std::size_t slot_offset(int ranks, std::size_t chunk_bytes, std::uint64_t index) {
  return sizeof(BlockState) + (ranks * sizeof(ShmSegment::RingState)) +
         (index * (sizeof(ShmSegment::Slot) + round_up(chunk_bytes, ShmSegment::kLine)));
}

}  // namespace

std::shared_ptr<ShmSegment> ShmSegment::connect(const GroupInfo& info,
                                                const std::shared_ptr<ShmHost>& host,
                                                std::size_t chunk_bytes) {
  const std::size_t chunk = round_up(chunk_bytes, std::size_t{16} * info.size());
  Mapping own;
  if (host->shares_with(info.members)) {
    try {
      own = host->heap()->allocate(slot_offset(info.size(), chunk, 2));
      state_of(own).mark = open_mark(info);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): an empty offset tells the peers.
    }
  }
  const auto block_offsets = info.job->exchange("board/" + info.id, info.members,
                                                own ? std::to_string(own.extent().offset) : "");
  if (std::ranges::any_of(block_offsets, &std::string::empty)) {
    if (own) {
      host->heap()->free(std::move(own));
    }
    return nullptr;
  }
  std::vector<Mapping> blocks(info.size());
  for (int rank = 0; rank < info.size(); ++rank) {
    if (rank != info.rank) {
      blocks[rank] =
          host->map(info.members[rank], {std::stoull(block_offsets[rank]), own.extent().bytes});
    }
  }
  blocks[info.rank] = std::move(own);
  return std::make_shared<ShmSegment>(info, host, chunk, std::move(blocks));
}

ShmSegment::ShmSegment(GroupInfo info, std::shared_ptr<ShmHost> host, std::size_t chunk_bytes,
                       std::vector<Mapping> blocks)
    : info_(std::move(info)),
      host_(std::move(host)),
      chunk_bytes_(chunk_bytes),
      blocks_(std::move(blocks)) {}

ShmSegment::~ShmSegment() {
  state_of(blocks_[info_.rank]).mark = 0;
  std::map<int, std::uint64_t> offsets;
  for (int rank = 0; rank < info_.size(); ++rank) {
    offsets[info_.members[rank]] = blocks_[rank].extent().offset + offsetof(BlockState, mark);
  }
  extras_.push_back(std::move(blocks_[info_.rank]));
  // A weak pointer, because the host owns the heap, which owns this function.
  host_->heap()->free_when(
      std::move(extras_), [offsets, open = open_mark(info_), owner = std::weak_ptr(host_)] {
        const std::shared_ptr<ShmHost> host = owner.lock();
        return host && std::ranges::all_of(offsets, [&](const auto& entry) {
                 return host->read_word(entry.first, entry.second).value_or(open) != open;
               });
      });
}

ShmSegment::RingState& ShmSegment::ring_state(int owner, int peer) const {
  return reinterpret_cast<RingState*>(blocks_[owner].data() + sizeof(BlockState))[peer];
}

ShmSegment::Slot& ShmSegment::slot(int owner, std::uint64_t barrier_number) const {
  return *reinterpret_cast<Slot*>(blocks_[owner].data() +
                                  slot_offset(info_.size(), chunk_bytes_, barrier_number % 2));
}

const Mapping& ShmSegment::allocate(std::size_t bytes) {
  return extras_.emplace_back(host_->heap()->allocate(bytes));
}

bool ShmSegment::has_gone(int rank) const {
  return info_.job->status().presence(info_.members[rank]) != Presence::Here ||
         state_of(blocks_[rank]).mark == 0;
}

void ShmSegment::mark_broken() {
  state_of(blocks_[info_.rank]).broken = true;
}

bool ShmSegment::is_broken(int rank) const {
  return state_of(blocks_[rank]).broken;
}

}  // namespace isograd

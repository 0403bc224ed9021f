#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "comm/shm/host.h"
#include "comm/transport.h"

namespace isograd {

/// A communicator's shared memory: one block per rank, which only that rank writes to.
///
///     | block state | ring state for rank 0 | ring state for rank 1 | ... | slot 0 | slot 1 |
///
/// The rings' states serve sends and receives, and the slots serve collectives. Ranks are those of
/// the communicator.
class ShmSegment {
 public:
  static constexpr std::size_t kLine = 64;

  /// One rank's side of its messages with one peer: its outgoing ring, how many bytes it has
  /// written there, and how many it has read from the peer's ring.
  struct alignas(kLine) RingState {
    /// Valid once `written` is not zero.
    Extent ring;
    std::atomic<std::uint64_t> written;
    std::atomic<std::uint64_t> consumed;
  };

  /// The head of a slot. A staging area of `chunk_bytes()` follows it.
  struct alignas(kLine) Slot {
    /// The number of the last barrier at which this slot was published. Storing it releases the
    /// rest of the slot.
    std::atomic<std::uint64_t> barrier_number;
    Signature signature;
    /// Where the rank's tensor lies in its heap, for an all-reduce in place. It is empty unless
    /// all of the tensor does.
    Location location;

    [[nodiscard]] std::byte* staging() { return reinterpret_cast<std::byte*>(this + 1); }
  };

  /// Collective. Null on all ranks unless each can map every other's memory.
  static std::shared_ptr<ShmSegment> connect(const GroupInfo& info,
                                             const std::shared_ptr<ShmHost>& host,
                                             std::size_t chunk_bytes);

  ShmSegment(GroupInfo info, std::shared_ptr<ShmHost> host, std::size_t chunk_bytes,
             std::vector<Mapping> blocks);
  ShmSegment(const ShmSegment&) = delete;
  ShmSegment& operator=(const ShmSegment&) = delete;
  /// The memory is freed only after the peers have closed their segments too.
  ~ShmSegment();

  [[nodiscard]] const GroupInfo& info() const { return info_; }
  [[nodiscard]] const ShmHost& host() const { return *host_; }
  /// The size of a staging area. It is a multiple of 16 bytes for each rank, so it divides among
  /// them for any dtype.
  [[nodiscard]] std::size_t chunk_bytes() const { return chunk_bytes_; }
  [[nodiscard]] RingState& ring_state(int owner, int peer) const;
  [[nodiscard]] Slot& slot(int owner, std::uint64_t barrier_number) const;

  /// Allocates another block, such as a ring, which is freed together with this rank's main one.
  /// Not thread-safe.
  const Mapping& allocate(std::size_t bytes);

  /// Whether `rank` will publish nothing more.
  [[nodiscard]] bool has_gone(int rank) const;
  /// Tells the peers that this rank has abandoned a call in which they read its tensors in place,
  /// so those may have changed.
  void mark_broken();
  [[nodiscard]] bool is_broken(int rank) const;

 private:
  GroupInfo info_;
  std::shared_ptr<ShmHost> host_;
  std::size_t chunk_bytes_;
  std::vector<Mapping> blocks_;
  std::vector<Mapping> extras_;
};

}  // namespace isograd

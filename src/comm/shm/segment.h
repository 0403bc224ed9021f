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
///     | state | lane to rank 0 | lane to rank 1 | ... | slot 0 | slot 1 |
///
/// Lanes serve the mailbox and slots the collectives. Ranks are those of the communicator.
class ShmSegment {
 public:
  static constexpr std::size_t kLine = 64;

  /// What a rank has exchanged with one peer.
  struct alignas(kLine) RingState {
    /// Valid once `written` is not zero.
    Extent ring;
    std::atomic<std::uint64_t> written;
    std::atomic<std::uint64_t> consumed;
  };

  /// The head of a slot. A staging area of `chunk_bytes()` follows it.
  struct alignas(kLine) Slot {
    /// The last step that was published in this slot. Storing it releases all the rest.
    std::atomic<std::uint64_t> barrier_number;
    Signature signature;
    /// Of the tensor, in a call that may work in place. An empty block means "not shared".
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
  /// The memory stays until the peers have closed their boards too.
  ~ShmSegment();

  [[nodiscard]] const GroupInfo& info() const { return info_; }
  [[nodiscard]] const ShmHost& host() const { return *host_; }
  /// A multiple of 16 bytes for each rank, so it divides among them for any dtype.
  [[nodiscard]] std::size_t chunk_bytes() const { return chunk_bytes_; }
  [[nodiscard]] RingState& ring_state(int owner, int peer) const;
  [[nodiscard]] Slot& slot(int owner, std::uint64_t barrier_number) const;

  /// A block that lasts as long as this rank's own. Not thread-safe.
  const Mapping& allocate(std::size_t bytes);

  /// Whether `rank` will publish nothing more.
  [[nodiscard]] bool has_gone(int rank) const;
  /// Says that this rank has abandoned a call, so memory that it offered may have changed.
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

#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <mutex>
#include <vector>

#include "comm/shm/heap.h"
#include "rpc/frame.h"

namespace isograd::rpc {

/// The sending end of a connection. Thread-safe.
///
/// The thread that calls `send` writes straight from the frame's memory for as long as the peer
/// keeps up, and copies the rest into a backlog. So it never waits for a slow peer, and may change
/// its tensors as soon as `send` has returned.
class FrameSender {
 public:
  /// `Drained` if the backlog is empty, and otherwise why no more of it can be written.
  enum class SendState : std::uint8_t { Drained, NotConnected, SocketFull, RingFull, Broken };

  /// `socket` must stay open until `close`. `ring` is shared memory for large blobs, or empty.
  void open(int socket, Mapping ring);
  /// Drops the backlog, and all later frames.
  void close();

  /// Returns true if this frame has started a backlog. The caller must then see that `resume` is
  /// called until the state is `Drained`.
  [[nodiscard]] bool send(const OutgoingFrame& frame);
  /// Writes what it can of the backlog, without blocking.
  SendState resume();
  [[nodiscard]] std::size_t backlog_bytes() const { return backlog_bytes_; }

 private:
  struct QueuedBytes {
    Bytes rest;
    bool is_large_blob = false;
    /// Owns the bytes of `rest` once they are in the backlog.
    std::vector<std::byte> copy;
  };

  SendState write();
  SendState write_to_socket();
  SendState write_to_ring();
  [[nodiscard]] bool takes_ring(const QueuedBytes& queued) const {
    return ring_ && queued.is_large_blob;
  }
  void consume(std::size_t count);

  std::mutex mutex_;
  int socket_ = -1;
  bool closed_ = false;
  Mapping ring_;
  std::size_t next_slot_ = 0;
  std::size_t free_slots_ = kSlots;
  std::deque<QueuedBytes> queue_;
  std::atomic<std::size_t> backlog_bytes_{0};
};

}  // namespace isograd::rpc

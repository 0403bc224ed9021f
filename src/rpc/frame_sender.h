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
/// The sender's own thread writes a frame from where it lies for as long as the peer keeps up, and
/// copies the rest into a backlog. So it never waits for a slow peer, and may change its tensors as
/// soon as `send` has returned.
class FrameSender {
 public:
  /// What the backlog waits for.
  enum class SendState : std::uint8_t { Drained, NotConnected, SocketFull, RingFull, Broken };

  /// `socket` must stay open until `close`. `ring` may be empty.
  void open(int socket, Mapping ring);
  /// Drops the backlog, and all later frames.
  void close();

  /// Returns whether a backlog has begun. Someone must then call `resume` until it needs nothing.
  [[nodiscard]] bool send(const OutgoingFrame& frame);
  /// Writes what it can of the backlog, without blocking.
  SendState resume();
  [[nodiscard]] std::size_t backlog_bytes() const { return backlog_bytes_; }

 private:
  struct QueuedBytes {
    Bytes rest;
    bool is_large_blob = false;
    /// In the backlog, what `rest` lies in.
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

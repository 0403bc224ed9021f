#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

#include "comm/shm/heap.h"
#include "rpc/frame.h"

namespace isograd::rpc {

/// The receiving end of a connection. One thread at a time.
class FrameReceiver {
 public:
  /// `socket` must outlive the receiver. `ring` is the sender's shared memory for large blobs, or
  /// empty if all bytes come through the socket.
  FrameReceiver(int socket, Mapping ring) : socket_(socket), ring_(std::move(ring)) {}

  /// Reads some of the bytes that have arrived, without blocking, and passes each complete frame to
  /// `deliver`. Returns false once the connection has ended. Throws for a frame beyond a limit.
  bool read(c10::function_ref<void(Frame)> deliver);

 private:
  [[nodiscard]] bool expects_slot() const;
  /// Copies the ring's next slot into the frame, tells the sender that the slot is free, and
  /// returns the number of bytes copied.
  std::size_t take_slot();

  const int socket_;
  const Mapping ring_;
  std::size_t next_slot_ = 0;
  FrameReader reader_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(kSharedBlobBytes);
};

}  // namespace isograd::rpc

#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

#include "comm/shm/heap.h"
#include "rpc/frame.h"

namespace isograd::rpc {

/// The receiving end of a connection. One thread at a time.
class FrameReceiver {
 public:
  /// `socket` must outlive it. `ring` may be empty.
  FrameReceiver(int socket, Mapping ring) : socket_(socket), ring_(std::move(ring)) {}

  /// Takes some of what has arrived, without blocking. Returns false once the connection has ended,
  /// and throws for a frame that it cannot take.
  bool read(c10::function_ref<void(Frame)> deliver);

 private:
  [[nodiscard]] bool expects_slot() const;
  /// Copies from the next slot, and frees it. Returns how much.
  std::size_t take_slot();

  const int socket_;
  const Mapping ring_;
  std::size_t next_slot_ = 0;
  FrameReader reader_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(kSharedBlobBytes);
};

}  // namespace isograd::rpc

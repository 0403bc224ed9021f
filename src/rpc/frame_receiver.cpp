#include "rpc/frame_receiver.h"

#include <sys/socket.h>

#include <algorithm>
#include <cstring>

#include "base/unix_socket.h"

namespace isograd::rpc {

bool FrameReceiver::expects_slot() const {
  return ring_ && reader_.blob_size() >= kSharedBlobBytes;
}

std::size_t FrameReceiver::take_slot() {
  const std::size_t count = std::min(reader_.space().size(), kSlotBytes);
  std::memcpy(reader_.space().data(), ring_.data() + (next_slot_++ % kSlots * kSlotBytes), count);
  // At most kSlots of these acknowledgements are unread, so the write fails only if the sender has
  // gone.
  retrying([&] { return ::send(socket_, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT); });
  return count;
}

bool FrameReceiver::read(c10::function_ref<void(Frame)> deliver) {
  const auto advance = [&](std::size_t count) {
    if (std::optional<Frame> frame = reader_.advance(count)) {
      deliver(std::move(*frame));
    }
  };
  const bool in_place = !expects_slot() && reader_.space().size() >= buffer_.size();
  const std::span<std::byte> target = in_place ? reader_.space() : std::span(buffer_);
  const auto received =
      retrying([&] { return ::recv(socket_, target.data(), target.size(), MSG_DONTWAIT); });
  if (received <= 0) {
    return received < 0 && errno == EAGAIN;
  }
  if (in_place) {
    advance(received);
    return true;
  }
  for (Bytes rest = target.first(received); !rest.empty();) {
    if (expects_slot()) {
      rest = rest.subspan(1);
      advance(take_slot());
    } else {
      const std::size_t count = std::min(rest.size(), reader_.space().size());
      std::memcpy(reader_.space().data(), rest.data(), count);
      rest = rest.subspan(count);
      advance(count);
    }
  }
  return true;
}

}  // namespace isograd::rpc

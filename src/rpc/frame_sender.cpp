#include "rpc/frame_sender.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/unix_socket.h"

namespace isograd::rpc {
namespace {

/// How long a peer may take no bytes and still count as keeping up.
constexpr int kPatienceMilliseconds = 2;
constexpr std::size_t kBuffersPerWrite = 64;

FrameSender::SendState state_after_error(FrameSender::SendState if_full) {
  return errno == EAGAIN ? if_full : FrameSender::SendState::Broken;
}

bool unblocks_soon(FrameSender::SendState state, int socket) {
  pollfd awaited{.fd = socket, .events = POLLOUT};
  if (state == FrameSender::SendState::RingFull) {
    awaited.events = POLLIN;
  }
  return (state == FrameSender::SendState::SocketFull ||
          state == FrameSender::SendState::RingFull) &&
         ::poll(&awaited, 1, kPatienceMilliseconds) > 0;
}

}  // namespace

void FrameSender::open(int socket, Mapping ring) {
  const std::scoped_lock lock(mutex_);
  socket_ = socket;
  ring_ = std::move(ring);
}

void FrameSender::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  ring_ = Mapping();
  queue_.clear();
  backlog_bytes_ = 0;
}

bool FrameSender::send(const OutgoingFrame& frame) {
  const std::vector<std::uint64_t> prefix = frame.prefix();
  const std::scoped_lock lock(mutex_);
  if (closed_) {
    return false;
  }
  const std::size_t earlier = queue_.size();
  try {
    queue_.push_back({std::as_bytes(std::span(prefix))});
    queue_.push_back({std::as_bytes(std::span(frame.head))});
    for (const Bytes blob : frame.blobs) {
      if (!blob.empty()) {
        queue_.push_back({blob, blob.size() >= kSharedBlobBytes});
      }
    }
    while (earlier == 0 && unblocks_soon(write(), socket_)) {
    }
    for (std::size_t index = earlier; index < queue_.size(); ++index) {
      QueuedBytes& queued = queue_[index];
      queued.copy.assign(queued.rest.begin(), queued.rest.end());
      queued.rest = queued.copy;
      backlog_bytes_ += queued.copy.size();
    }
  } catch (const std::bad_alloc&) {
    // Half a frame cannot be taken back, so the connection ends here.
    closed_ = true;
    queue_.clear();
    return true;
  }
  return earlier == 0 && !queue_.empty();
}

FrameSender::SendState FrameSender::resume() {
  const std::scoped_lock lock(mutex_);
  return closed_ ? SendState::Broken : write();
}

FrameSender::SendState FrameSender::write() {
  SendState state = socket_ < 0 ? SendState::NotConnected : SendState::Drained;
  while (state == SendState::Drained && !queue_.empty()) {
    state = takes_ring(queue_.front()) ? write_to_ring() : write_to_socket();
  }
  return state;
}

FrameSender::SendState FrameSender::write_to_socket() {
  std::array<iovec, kBuffersPerWrite> parts;
  msghdr header{.msg_iov = parts.data()};
  for (const QueuedBytes& queued : queue_) {
    if (takes_ring(queued) || header.msg_iovlen == parts.size()) {
      break;
    }
    parts[header.msg_iovlen++] = {const_cast<std::byte*>(queued.rest.data()), queued.rest.size()};
  }
  const auto sent =
      retrying([&] { return ::sendmsg(socket_, &header, MSG_NOSIGNAL | MSG_DONTWAIT); });
  if (sent < 0) {
    return state_after_error(SendState::SocketFull);
  }
  consume(sent);
  return SendState::Drained;
}

FrameSender::SendState FrameSender::write_to_ring() {
  if (free_slots_ == 0) {
    std::array<char, kSlots> acknowledgements{};
    const auto freed = retrying([&] {
      return ::recv(socket_, acknowledgements.data(), acknowledgements.size(), MSG_DONTWAIT);
    });
    if (freed <= 0) {
      return freed == 0 ? SendState::Broken : state_after_error(SendState::RingFull);
    }
    free_slots_ = freed;
  }
  const Bytes rest = queue_.front().rest;
  const std::size_t count = std::min(rest.size(), kSlotBytes);
  // No fence is needed: the peer reads the slot only after it has received the byte sent below.
  std::memcpy(ring_.data() + (next_slot_ % kSlots * kSlotBytes), rest.data(), count);
  if (retrying([&] { return ::send(socket_, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT); }) < 0) {
    return state_after_error(SendState::SocketFull);
  }
  ++next_slot_;
  --free_slots_;
  consume(count);
  return SendState::Drained;
}

void FrameSender::consume(std::size_t count) {
  while (!queue_.empty() && count >= queue_.front().rest.size()) {
    count -= queue_.front().rest.size();
    backlog_bytes_ -= queue_.front().copy.size();
    queue_.pop_front();
  }
  if (count > 0) {
    queue_.front().rest = queue_.front().rest.subspan(count);
  }
}

}  // namespace isograd::rpc

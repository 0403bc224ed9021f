#include "rpc/outlet.h"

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
constexpr std::size_t kPiecesPerWrite = 64;

Outlet::Need failed_for(Outlet::Need shortage) {
  return errno == EAGAIN ? shortage : Outlet::Need::Repair;
}

bool is_met_soon(Outlet::Need need, int socket) {
  pollfd wish{.fd = socket, .events = POLLOUT};
  if (need == Outlet::Need::Slot) {
    wish.events = POLLIN;
  }
  return (need == Outlet::Need::Room || need == Outlet::Need::Slot) &&
         ::poll(&wish, 1, kPatienceMilliseconds) > 0;
}

}  // namespace

void Outlet::open(int socket, Mapping ring) {
  const std::scoped_lock lock(mutex_);
  socket_ = socket;
  ring_ = std::move(ring);
}

void Outlet::close() {
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  ring_ = Mapping();
  pieces_.clear();
  backlog_bytes_ = 0;
}

bool Outlet::send(const OutgoingFrame& frame) {
  const std::vector<std::uint64_t> prefix = frame.prefix();
  const std::scoped_lock lock(mutex_);
  if (closed_) {
    return false;
  }
  const std::size_t earlier = pieces_.size();
  try {
    pieces_.push_back({std::as_bytes(std::span(prefix))});
    pieces_.push_back({std::as_bytes(std::span(frame.head))});
    for (const Bytes blob : frame.blobs) {
      if (!blob.empty()) {
        pieces_.push_back({blob, blob.size() >= kSharedBlobBytes});
      }
    }
    while (earlier == 0 && is_met_soon(write(), socket_)) {
    }
    for (std::size_t index = earlier; index < pieces_.size(); ++index) {
      Piece& piece = pieces_[index];
      piece.copy.assign(piece.rest.begin(), piece.rest.end());
      piece.rest = piece.copy;
      backlog_bytes_ += piece.copy.size();
    }
  } catch (const std::bad_alloc&) {
    // Half a frame cannot be taken back, so the connection ends here.
    closed_ = true;
    pieces_.clear();
    return true;
  }
  return earlier == 0 && !pieces_.empty();
}

Outlet::Need Outlet::resume() {
  const std::scoped_lock lock(mutex_);
  return closed_ ? Need::Repair : write();
}

Outlet::Need Outlet::write() {
  Need need = socket_ < 0 ? Need::Connection : Need::Nothing;
  while (need == Need::Nothing && !pieces_.empty()) {
    need = takes_ring(pieces_.front()) ? write_to_ring() : write_to_socket();
  }
  return need;
}

Outlet::Need Outlet::write_to_socket() {
  std::array<iovec, kPiecesPerWrite> parts;
  msghdr header{.msg_iov = parts.data()};
  for (const Piece& piece : pieces_) {
    if (takes_ring(piece) || header.msg_iovlen == parts.size()) {
      break;
    }
    parts[header.msg_iovlen++] = {const_cast<std::byte*>(piece.rest.data()), piece.rest.size()};
  }
  const auto sent =
      retrying([&] { return ::sendmsg(socket_, &header, MSG_NOSIGNAL | MSG_DONTWAIT); });
  if (sent < 0) {
    return failed_for(Need::Room);
  }
  consume(sent);
  return Need::Nothing;
}

Outlet::Need Outlet::write_to_ring() {
  if (free_slots_ == 0) {
    std::array<char, kSlots> notes{};
    const auto freed =
        retrying([&] { return ::recv(socket_, notes.data(), notes.size(), MSG_DONTWAIT); });
    if (freed <= 0) {
      return freed == 0 ? Need::Repair : failed_for(Need::Slot);
    }
    free_slots_ = freed;
  }
  const Bytes rest = pieces_.front().rest;
  const std::size_t count = std::min(rest.size(), kSlotBytes);
  // The socket orders this copy with the peer's.
  std::memcpy(ring_.data() + (next_slot_ % kSlots * kSlotBytes), rest.data(), count);
  if (retrying([&] { return ::send(socket_, "", 1, MSG_NOSIGNAL | MSG_DONTWAIT); }) < 0) {
    return failed_for(Need::Room);
  }
  ++next_slot_;
  --free_slots_;
  consume(count);
  return Need::Nothing;
}

void Outlet::consume(std::size_t count) {
  while (!pieces_.empty() && count >= pieces_.front().rest.size()) {
    count -= pieces_.front().rest.size();
    backlog_bytes_ -= pieces_.front().copy.size();
    pieces_.pop_front();
  }
  if (count > 0) {
    pieces_.front().rest = pieces_.front().rest.subspan(count);
  }
}

}  // namespace isograd::rpc

#include "base/unix_socket.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>

namespace isograd {
namespace {

/// A message of one byte, with room for one descriptor as ancillary data.
struct DescriptorMessage {
  DescriptorMessage() {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

bool peer_is_this_user(int socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return ::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == ::geteuid();
}

bool send_descriptor(int socket, int file) {
  DescriptorMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof file);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), &file, sizeof file);
  if (file < 0) {
    message.header.msg_controllen = 0;
  }
  return retrying([&] { return ::sendmsg(socket, &message.header, MSG_NOSIGNAL); }) > 0;
}

std::optional<Descriptor> receive_descriptor(int socket) {
  DescriptorMessage message;
  if (retrying([&] { return ::recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC); }) <= 0) {
    return std::nullopt;
  }
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  int file = -1;
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    std::memcpy(&file, CMSG_DATA(rights), sizeof file);
  }
  return Descriptor(file);
}

}  // namespace isograd

#include "comm/shm/file_exchange.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <sstream>
#include <string>
#include <thread>

#include "base/text.h"
#include "job/job.h"

namespace isograd {
namespace {

constexpr timeval kSocketTimeout{.tv_sec = 30, .tv_usec = 0};

template <typename Action>
auto retrying(Action action) {
  auto result = action();
  while (result < 0 && errno == EINTR) {
    result = action();
  }
  return result;
}

/// An address in the abstract namespace, which leaves no file behind.
struct Address {
  explicit Address(const std::string& name) {
    name.copy(&storage.sun_path[1], sizeof storage.sun_path - 1);
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_un storage{.sun_family = AF_UNIX};
};

/// One byte, with room for a descriptor.
struct Parcel {
  Parcel() {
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

Descriptor make_socket() {
  return Descriptor(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
}

/// Bounds the waits on `socket`, and says whether its peer runs as this user.
bool prepare(const Descriptor& socket) {
  ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &kSocketTimeout, sizeof kSocketTimeout);
  ucred peer{};
  socklen_t length = sizeof peer;
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == ::geteuid();
}

/// Hands `file` to processes of this user that know the secret, for as long as it lives.
class Server {
 public:
  explicit Server(int file) : file_(file) {
    const Address address(name_);
    if (file >= 0 && socket_ && ::bind(socket_.get(), address.get(), sizeof address.storage) == 0 &&
        ::listen(socket_.get(), SOMAXCONN) == 0) {
      thread_ = std::thread([this] { serve(); });
    }
  }
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server() {
    if (thread_.joinable()) {
      ::shutdown(socket_.get(), SHUT_RDWR);
      thread_.join();
    }
  }

  [[nodiscard]] std::string invitation() const { return text(name_, " ", secret_); }

 private:
  void serve() {
    const auto accept = [&] { return ::accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC); };
    while (const Descriptor client{retrying(accept)}) {
      std::string secret(secret_.size(), '\0');
      if (prepare(client) &&
          retrying([&] { return ::recv(client.get(), secret.data(), secret.size(), 0); }) > 0 &&
          secret == secret_) {
        Parcel parcel;
        cmsghdr* rights = CMSG_FIRSTHDR(&parcel.header);
        rights->cmsg_len = CMSG_LEN(sizeof file_);
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        std::memcpy(CMSG_DATA(rights), &file_, sizeof file_);
        retrying([&] { return ::sendmsg(client.get(), &parcel.header, MSG_NOSIGNAL); });
      }
    }
  }

  int file_;
  std::string name_ = "isograd-" + random_token();
  std::string secret_ = random_token();
  Descriptor socket_ = make_socket();
  std::thread thread_;
};

Descriptor fetch(const std::string& invitation) {
  std::string name;
  std::string secret;
  std::istringstream(invitation) >> name >> secret;
  const Address address(name);
  const Descriptor socket = make_socket();
  Parcel parcel;
  if (retrying([&] { return ::connect(socket.get(), address.get(), sizeof address.storage); }) !=
          0 ||
      !prepare(socket) || ::send(socket.get(), secret.data(), secret.size(), MSG_NOSIGNAL) < 0 ||
      retrying([&] { return ::recvmsg(socket.get(), &parcel.header, MSG_CMSG_CLOEXEC); }) <= 0) {
    return {};
  }
  const cmsghdr* rights = CMSG_FIRSTHDR(&parcel.header);
  int file = -1;
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    std::memcpy(&file, CMSG_DATA(rights), sizeof file);
  }
  return Descriptor(file);
}

}  // namespace

std::map<int, Descriptor> exchange_files(Job& job, int file) {
  const std::vector<int>& ranks = job.neighbours();
  std::map<int, Descriptor> files;
  if (ranks.size() == 1) {
    return files;
  }
  const Server server(file);
  const auto invitations = job.exchange(text("files/", ranks.front()), ranks, server.invitation());
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    if (ranks[i] != job.rank()) {
      if (Descriptor theirs = fetch(invitations[i])) {
        files.emplace(ranks[i], std::move(theirs));
      }
    }
  }
  // The server must outlast the slowest rank's fetch.
  job.exchange(text("fetched/", ranks.front()), ranks, "");
  return files;
}

}  // namespace isograd

#include "comm/shm/file_exchange.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <sstream>
#include <string>
#include <thread>

#include "base/text.h"
#include "base/threads.h"
#include "base/unix_socket.h"
#include "job/job.h"

namespace isograd {
namespace {

constexpr timeval kSocketTimeout{.tv_sec = 30, .tv_usec = 0};

/// An address in the abstract namespace, which leaves no file behind.
struct AbstractAddress {
  explicit AbstractAddress(const std::string& name) {
    name.copy(&storage.sun_path[1], sizeof storage.sun_path - 1);
  }
  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_un storage{.sun_family = AF_UNIX};
};

Descriptor make_socket() {
  return Descriptor(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
}

/// Bounds the waits on `socket`, and says whether its peer runs as this user.
bool prepare(const Descriptor& socket) {
  ::setsockopt(socket.get(), SOL_SOCKET, SO_RCVTIMEO, &kSocketTimeout, sizeof kSocketTimeout);
  return peer_is_this_user(socket.get());
}

/// Hands `file` to processes of this user that know the secret, for as long as it lives.
class FileServer {
 public:
  explicit FileServer(int file) : file_(file) {
    const AbstractAddress address(name_);
    if (file >= 0 && socket_ && ::bind(socket_.get(), address.get(), sizeof address.storage) == 0 &&
        ::listen(socket_.get(), SOMAXCONN) == 0) {
      thread_ = start_thread([this] { serve(); });
    }
  }
  FileServer(const FileServer&) = delete;
  FileServer& operator=(const FileServer&) = delete;
  ~FileServer() {
    if (thread_.joinable()) {
      ::shutdown(socket_.get(), SHUT_RDWR);
      thread_.join();
    }
  }

  [[nodiscard]] std::string name_and_secret() const { return text(name_, " ", secret_); }

 private:
  void serve() {
    const auto accept = [&] { return ::accept4(socket_.get(), nullptr, nullptr, SOCK_CLOEXEC); };
    while (const Descriptor client{retrying(accept)}) {
      std::string secret(secret_.size(), '\0');
      if (prepare(client) &&
          retrying([&] { return ::recv(client.get(), secret.data(), secret.size(), 0); }) > 0 &&
          secret == secret_) {
        send_descriptor(client.get(), file_);
      }
    }
  }

  int file_;
  std::string name_ = "isograd-" + random_token();
  std::string secret_ = random_token();
  Descriptor socket_ = make_socket();
  std::thread thread_;
};

Descriptor fetch(const std::string& name_and_secret) {
  std::string name;
  std::string secret;
  std::istringstream(name_and_secret) >> name >> secret;
  const AbstractAddress address(name);
  const Descriptor socket = make_socket();
  if (retrying([&] { return ::connect(socket.get(), address.get(), sizeof address.storage); }) !=
          0 ||
      !prepare(socket) || ::send(socket.get(), secret.data(), secret.size(), MSG_NOSIGNAL) < 0) {
    return {};
  }
  return receive_descriptor(socket.get()).value_or(Descriptor());
}

}  // namespace

std::map<int, Descriptor> exchange_files(Job& job, int file) {
  const std::vector<int>& ranks = job.neighbours();
  std::map<int, Descriptor> files;
  if (ranks.size() == 1) {
    return files;
  }
  const FileServer server(file);
  const auto servers = job.exchange(text("files/", ranks.front()), ranks, server.name_and_secret());
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    if (ranks[i] != job.rank()) {
      if (Descriptor theirs = fetch(servers[i])) {
        files.emplace(ranks[i], std::move(theirs));
      }
    }
  }
  // The server must outlast the slowest rank's fetch.
  job.exchange(text("fetched/", ranks.front()), ranks, "");
  return files;
}

}  // namespace isograd

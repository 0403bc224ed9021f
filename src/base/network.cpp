#include "base/network.h"

#include <ifaddrs.h>
#include <isograd/error.h>
#include <net/if.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <memory>
#include <system_error>

#include "base/text.h"

namespace isograd {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

AddressList look_up(const std::string& host, std::uint16_t port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  const int status = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list);
  if (status != 0) {
    throw UsageError(text("Could not find the host \"", host, "\": ", ::gai_strerror(status),
                          ". Give a name that every host knows, or an IP address."));
  }
  return {list, &::freeaddrinfo};
}

struct NumericAddress {
  std::string address;
  std::uint16_t port;
};

NumericAddress numeric(const sockaddr* address, socklen_t length) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (::getnameinfo(address, length, host.data(), host.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    throw Error("Could not print a network address.");
  }
  return {host.data(), static_cast<std::uint16_t>(std::stoi(port.data()))};
}

NumericAddress local_endpoint(const Descriptor& socket) {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  if (::getsockname(socket.get(), address, &length) != 0) {
    throw_system_error("read a socket's address");
  }
  return numeric(address, length);
}

std::optional<std::string> first_interface_address() {
  ifaddrs* list = nullptr;
  if (::getifaddrs(&list) != 0) {
    return std::nullopt;
  }
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(list, &::freeifaddrs);
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr != nullptr && entry->ifa_addr->sa_family == AF_INET &&
        (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) == IFF_UP) {
      return numeric(entry->ifa_addr, sizeof(sockaddr_in)).address;
    }
  }
  return std::nullopt;
}

}  // namespace

std::string resolve(const std::string& host) {
  const AddressList list = look_up(host, 0);
  const addrinfo* best = list.get();
  for (const addrinfo* entry = best; entry != nullptr; entry = entry->ai_next) {
    if (entry->ai_family == AF_INET) {
      best = entry;
      break;
    }
  }
  return numeric(best->ai_addr, best->ai_addrlen).address;
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1";
}

std::optional<std::string> route_to(const std::string& address) {
  const AddressList target = look_up(address, 1);
  const Descriptor socket(::socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (!socket || ::connect(socket.get(), target->ai_addr, target->ai_addrlen) != 0) {
    return std::nullopt;
  }
  return local_endpoint(socket).address;
}

std::string public_address() {
  try {
    if (const std::string named = resolve(host_name()); !is_loopback(named)) {
      if (route_to(named) == named) {
        return named;
      }
    }
  } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): an interface will do.
  }
  return first_interface_address().value_or(kLoopback);
}

std::string host_name() {
  std::array<char, 256> name{};
  return ::gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "unknown";
}

std::string host_identity() {
  std::string boot = host_name();
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return boot + std::filesystem::read_symlink("/proc/self/ns/net", ignored).string();
}

bool is_listening(const std::string& address, std::uint16_t port, Milliseconds limit) {
  const AddressList target = look_up(address, port);
  const Descriptor socket(::socket(target->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const timeval patience{.tv_sec = limit.count() / 1000, .tv_usec = limit.count() % 1000 * 1000};
  const int on = 1;
  if (!socket ||
      ::setsockopt(socket.get(), SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience) != 0 ||
      ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0) {
    throw_system_error("make a socket");
  }
  if (::connect(socket.get(), target->ai_addr, target->ai_addrlen) != 0) {
    return false;
  }
  // A socket that is given the very port it dials connects to itself. SO_REUSEADDR keeps that port
  // open to the listener that is still to come.
  const NumericAddress local = local_endpoint(socket);
  return local.port != port || local.address != address;
}

Listener listen_on(const std::string& address, std::uint16_t port) {
  const AddressList local = look_up(address, port);
  Descriptor socket(::socket(local->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  if (!socket || ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      ::bind(socket.get(), local->ai_addr, local->ai_addrlen) != 0 ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    const std::string reason = std::system_category().message(errno);
    throw UsageError(text("Could not listen on ", address, " port ", port, ": ", reason,
                          ". Choose a free port, and an address of rank 0's host."));
  }
  const std::uint16_t chosen = local_endpoint(socket).port;
  return {std::move(socket), chosen};
}

}  // namespace isograd

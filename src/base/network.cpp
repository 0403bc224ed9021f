#include "base/network.h"

#include <ifaddrs.h>
#include <isograd/error.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <system_error>
#include <thread>

#include "base/interrupt.h"
#include "base/text.h"

namespace isograd {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

constexpr Milliseconds kLongestPause{500};
constexpr Milliseconds kSilentWait{5000};

/// Null if there is no address. `status` then says why.
AddressList try_look_up(const std::string& host, std::uint16_t port, int& status) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  status = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list);
  return {status == 0 ? list : nullptr, &::freeaddrinfo};
}

std::string describe_unknown_host(const std::string& host, int status) {
  return text("Could not find the host \"", host, "\": ", ::gai_strerror(status), ".");
}

AddressList look_up(const std::string& address, std::uint16_t port) {
  int status = 0;
  AddressList list = try_look_up(address, port, status);
  if (!list) {
    throw UsageError(describe_unknown_host(address, status));
  }
  return list;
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

bool is_ipv4(const std::string& address) {
  return address.find(':') == std::string::npos;
}

std::vector<std::string> addresses_of(const std::string& host, int& status) {
  std::vector<std::string> addresses;
  const AddressList list = try_look_up(host, 0, status);
  for (const addrinfo* entry = list.get(); entry != nullptr; entry = entry->ai_next) {
    if (std::string address = numeric(entry->ai_addr, entry->ai_addrlen).address;
        std::ranges::count(addresses, address) == 0) {
      addresses.push_back(std::move(address));
    }
  }
  std::ranges::stable_partition(addresses, is_ipv4);
  return addresses;
}

/// Other hosts cannot reach a loopback address, and an IPv6 address of one link needs the name of
/// an interface, which differs between hosts.
bool is_public(const std::string& address) {
  return !is_loopback(address) && !address.starts_with("fe80:");
}

std::optional<std::string> first_interface_address() {
  static constexpr std::array kBridges{"docker", "virbr", "br-", "cni", "podman", "lxcbr", "lxdbr"};
  ifaddrs* list = nullptr;
  if (::getifaddrs(&list) != 0) {
    return std::nullopt;
  }
  const std::unique_ptr<ifaddrs, decltype(&::freeifaddrs)> owner(list, &::freeifaddrs);
  // By whether it is a bridge, and whether it is IPv6.
  std::map<std::pair<bool, bool>, std::string> firsts;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if ((family != AF_INET && family != AF_INET6) ||
        (entry->ifa_flags & (IFF_UP | IFF_LOOPBACK)) != IFF_UP) {
      continue;
    }
    const socklen_t length = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    const bool is_bridge = std::ranges::any_of(kBridges, [&](const char* prefix) {
      return std::string_view(entry->ifa_name).starts_with(prefix);
    });
    if (const std::string address = numeric(entry->ifa_addr, length).address; is_public(address)) {
      firsts.try_emplace({is_bridge, family == AF_INET6}, address);
    }
  }
  return firsts.empty() ? std::nullopt : std::optional(firsts.begin()->second);
}

bool has_ipv6() {
  return static_cast<bool>(Descriptor(::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0)));
}

}  // namespace

std::vector<std::string> resolve(const std::string& host, const Deadline& deadline) {
  const bool may_be_a_name = std::ranges::all_of(host, [](unsigned char each) {
    return std::isalnum(each) != 0 || each == '.' || each == '-' || each == '_';
  });
  std::optional<Deadline> silence(kSilentWait);
  for (Milliseconds pause(10);; pause = std::min(2 * pause, kLongestPause)) {
    int status = 0;
    if (std::vector<std::string> addresses = addresses_of(host, status); !addresses.empty()) {
      return addresses;
    }
    if (!may_be_a_name || deadline.passed()) {
      throw UsageError(describe_unknown_host(host, status) +
                       " Give a name that every host knows, or an IP address.");
    }
    if (silence && silence->passed()) {
      warn(text(describe_unknown_host(host, status), " Trying again for up to ", deadline.seconds(),
                " s, in case it is still starting."));
      silence.reset();
    }
    check_interrupt();
    std::this_thread::sleep_for(std::min(pause, deadline.remaining()));
  }
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1";
}

std::optional<std::string> route_to(const std::string& host) {
  int status = 0;
  for (const std::string& address : addresses_of(host, status)) {
    const AddressList target = look_up(address, 1);
    const Descriptor socket(::socket(target->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (socket && ::connect(socket.get(), target->ai_addr, target->ai_addrlen) == 0) {
      if (std::string own = local_endpoint(socket).address; !is_loopback(own)) {
        return own;
      }
    }
  }
  return std::nullopt;
}

std::string public_address() {
  int status = 0;
  for (const std::string& named : addresses_of(host_name(), status)) {
    if (is_public(named) && route_to(named) == named) {
      return named;
    }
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
  if (!socket && errno == EAFNOSUPPORT) {
    return false;
  }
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
  const AddressList local =
      look_up(address == kAllAddresses && !has_ipv6() ? "0.0.0.0" : address, port);
  Descriptor socket(::socket(local->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  const int off = 0;
  if (!socket || ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
      (local->ai_family == AF_INET6 &&
       ::setsockopt(socket.get(), IPPROTO_IPV6, IPV6_V6ONLY, &off, sizeof off) != 0) ||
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

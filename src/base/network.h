#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "base/descriptor.h"

namespace isograd {

inline constexpr const char* kLoopback = "127.0.0.1";
/// To `listen_on`, this stands for all addresses of the host, in IPv4 and IPv6.
inline constexpr const char* kAllAddresses = "::";

/// The numeric addresses of `host`, those of IPv4 first. A name may get its addresses only after
/// the job has started, as on Kubernetes, so this tries until `deadline` and then throws a
/// `UsageError`.
std::vector<std::string> resolve(const std::string& host, const Deadline& deadline);

[[nodiscard]] bool is_loopback(const std::string& address);

/// The address of this host from which packets to `host` leave, by the first of its addresses that
/// has a route other than loopback. Sends nothing to `host`.
std::optional<std::string> route_to(const std::string& host);

/// An address at which other hosts are likely to reach this one: that of its name or, where that
/// is missing or a loopback address, that of its first interface. IPv4 comes before IPv6, and the
/// bridges of containers and virtual machines come last.
std::string public_address();

std::string host_name();

/// Equal for two processes if they share a kernel and a network namespace.
std::string host_identity();

/// Whether something accepts a TCP connection at the numeric `address` within `limit`.
bool is_listening(const std::string& address, std::uint16_t port, Milliseconds limit);

struct Listener {
  Descriptor socket;
  std::uint16_t port = 0;
};

/// Listens on the numeric `address` alone. Port 0 picks a free one.
Listener listen_on(const std::string& address, std::uint16_t port);

}  // namespace isograd

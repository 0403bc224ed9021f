#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/deadline.h"
#include "base/descriptor.h"

namespace isograd {

inline constexpr const char* kLoopback = "127.0.0.1";

/// The numeric address of `host`, IPv4 if it has one. Throws a `UsageError` if it has none.
std::string resolve(const std::string& host);

[[nodiscard]] bool is_loopback(const std::string& address);

/// The address of this host from which packets to the numeric `address` leave. Sends nothing.
std::optional<std::string> route_to(const std::string& address);

/// An address at which other hosts are likely to reach this one: that of its name or, where that
/// is missing or a loopback address, that of its first interface.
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

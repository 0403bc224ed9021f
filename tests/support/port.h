#pragma once

#include <cstdint>

namespace isograd::testing {

/// A loopback port at which nothing listens. Until this process ends, the kernel gives it to no
/// socket that asks for any port, so tests that run at the same time cannot take it. A server can
/// listen at it if it sets SO_REUSEADDR, as those of isograd and LibTorch do.
std::uint16_t reserve_port();

}  // namespace isograd::testing

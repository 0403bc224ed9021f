#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/deadline.h"

namespace isograd {

/// The value of an environment variable without surrounding white space. Empty counts as unset.
std::optional<std::string> variable(const char* name);

/// Reads a whole number in [`low`, `high`], or throws a `UsageError` that names `source`.
std::int64_t parse_integer(std::string_view value, std::string_view source, std::int64_t low,
                           std::int64_t high);

enum class TransportChoice : std::uint8_t { Automatic, Gloo };

/// Every environment setting of the library.
struct Settings {
  /// ISOGRAD_TRANSPORT: "auto" or "gloo".
  TransportChoice transport = TransportChoice::Automatic;
  /// ISOGRAD_TIMEOUT, in seconds.
  Milliseconds timeout = std::chrono::minutes(30);
  /// ISOGRAD_PEER_TIMEOUT, in seconds: how long a rank may be frozen or cut off.
  Milliseconds peer_timeout = std::chrono::seconds(60);
  /// ISOGRAD_EXACT, 0 or 1: whether sums keep rank order on every transport.
  bool exact = false;
  /// ISOGRAD_CHUNK_BYTES: how much passes through shared memory at a time.
  std::size_t chunk_bytes = std::size_t{256} << 10;
  /// ISOGRAD_POOL, 0 or 1: whether gradients and weights are put where peers can read them.
  bool pool = true;
  /// ISOGRAD_SECRET: what the workers of a job prove to each other that they know. May be empty.
  std::string secret;
  /// ISOGRAD_MIN_RANKS: the fewest ranks with which an `ElasticTrainer` goes on.
  int min_ranks = 1;
  /// ISOGRAD_TRACE: the file that gets the ranks' timeline. Empty for none.
  std::string trace;

  /// Throws a `UsageError` that names a malformed variable.
  static Settings from_environment();
  /// Those that must be the same on all ranks, for a comparison.
  [[nodiscard]] std::string describe_shared() const;
};

}  // namespace isograd

#pragma once

#include <cstddef>
#include <cstdint>

namespace isograd {

/// The dtype in which weights are gathered: that of their shards, or a wrapper's `param_dtype`.
enum class Precision : std::int64_t { Stored, Compute };

/// What a rank tells the others at an exchange of level 3. It is sent as bytes.
struct UnshardRequest {
  /// Why the rank has come.
  enum class Reason : std::int64_t { Forward, Backward, EndOfPass, EndOfEdit, Aborted, Joined };

  Reason reason = Reason::EndOfPass;
  std::int64_t unit = -1;
  Precision precision = Precision::Stored;
  /// Requests in backward are met from the latest visit down.
  std::int64_t visit = 0;
  /// The all-gather is left out if no rank that requests the unit lacks its weights.
  std::int64_t lacks_weights = 0;
  std::size_t ready_buckets = 0;
  /// Whether the reducer is in a backward pass, and whether a commit follows that pass.
  std::int64_t is_in_pass = 0;
  std::int64_t commits = 0;
  /// The sum of the checksums of the units that this rank has left since the last exchange.
  std::uint64_t edits = 0;
  /// How edits through a `state_dict` have changed the checksum of the unit that it calls.
  std::uint64_t copy_edits = 0;
  /// Whether something else has launched a collective on the device since the last exchange.
  std::int64_t follows_other_launch = 0;
  /// Whether this rank can no longer rely on the `ExchangeScripts`.
  std::int64_t drops_scripts = 0;

  bool operator==(const UnshardRequest&) const = default;
  [[nodiscard]] bool same_as(const UnshardRequest& other) const {
    return reason == other.reason && unit == other.unit && precision == other.precision;
  }
  [[nodiscard]] bool disagrees_with(const UnshardRequest& other) const {
    return reason != Reason::Joined && !same_as(other);
  }
};

}  // namespace isograd

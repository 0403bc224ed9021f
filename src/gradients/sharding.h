#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "comm/shard_spec.h"

namespace isograd {

/// What a reducer needs to know of a sharded model. The answers are the same on all ranks.
class Sharding {
 public:
  virtual ~Sharding() = default;

  /// Empty for a parameter whose gradient every rank gets whole.
  [[nodiscard]] virtual std::optional<ShardSpec> spec_of(const at::Tensor& parameter) const = 0;
  /// Changes whenever the splits do.
  [[nodiscard]] virtual std::uint64_t edition() const = 0;

  /// Whether the ranks meet during backward, to gather weights. Buckets then leave at those
  /// meetings, so that all ranks launch both in one order.
  [[nodiscard]] virtual bool gathers() const = 0;
  /// Collective, at the end of every pass. Throws a `StepAbortedError` if another rank's threw.
  virtual void end_pass() = 0;
  /// Takes the place of `end_pass`, or follows one that threw. Does not block.
  virtual void abort_pass() = 0;
};

}  // namespace isograd

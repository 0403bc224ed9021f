#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

#include "gradients/param_layout.h"

namespace isograd {

class Communicator;
class CopyBatch;

/// Reads and changes as much of a parameter's gradient as this rank holds: all of an ordinary
/// gradient, or this rank's range of a sharded one. Local, and unseen by autograd.
///
/// Using the values of a sharded gradient throws a `UsageError` until they have been reduced.
class GradientAccessor {
 public:
  /// `parameter` must outlive the accessor.
  explicit GradientAccessor(const at::Tensor& parameter) : parameter_(parameter) {}

  [[nodiscard]] bool exists() const { return parameter_.grad().defined(); }
  /// These are empty unless the gradient is sharded. `shards` throws if the wrapper is gone.
  [[nodiscard]] std::optional<std::int64_t> first_own_element() const;
  [[nodiscard]] std::optional<FlatShards> shards() const;
  /// The gradient's own memory. It may be sparse, and is undefined if there is no gradient.
  [[nodiscard]] at::Tensor values() const;
  /// This rank's range of `shards`, dense and in at least 32 bits, whether or not the gradient is
  /// sharded. It may be undefined on a rank that owns nothing. The gradient must exist.
  [[nodiscard]] at::Tensor range(const FlatShards& shards) const;
  /// The same, but a range that has to be converted gets its values only from `copies`.
  [[nodiscard]] at::Tensor range(const FlatShards& shards, CopyBatch& copies) const;
  /// True if there is no gradient. Waits for the device.
  [[nodiscard]] bool is_zero() const;
  /// Changes when the gradient, which must exist, is zeroed in place.
  [[nodiscard]] std::int64_t version() const;

  /// Removes the gradient and returns it, for a later `restore` or `accumulate`.
  [[nodiscard]] at::Tensor take() const;
  /// Replaces the gradient with one that was taken, or with none.
  void restore(at::Tensor taken = {}) const;
  /// Adds a gradient that was taken. If that one is sharded, the present one must be too.
  void accumulate(at::Tensor taken) const;

 private:
  const at::Tensor& parameter_;
};

/// Collective. A loss scaler must skip a step on all ranks or on none, but each rank sees only its
/// own part of the gradients. This sets `found_inf` to its maximum over the ranks, and does not
/// wait for a device.
void agree_on_overflow(Communicator& comm, const at::Tensor& found_inf);
/// Collective. Whether any rank has found an overflow.
bool agree_on_overflow(Communicator& comm, bool found);

}  // namespace isograd

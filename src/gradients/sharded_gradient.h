#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>

#include "comm/communicator.h"
#include "device/batches.h"
#include "gradients/param_layout.h"

namespace isograd {

/// A gradient whose elements are divided among ranks.
///
/// The parameter's `.grad` is a placeholder that keeps it, so whatever resets `.grad` drops it. The
/// placeholder can be zeroed, converted with its module, and unscaled as loss scalers do. Any other
/// use of its values throws.
class ShardedGradient final : public StorageOwner {
 public:
  /// Null unless `gradient`, which may be undefined, is a placeholder.
  static ShardedGradient* of(const at::Tensor& gradient);

  /// The storage of a new gradient of zeros, for `placeholder`.
  static c10::Storage create(const at::Tensor& parameter, const ShardSpec& spec,
                             const std::shared_ptr<Communicator>& comm);
  static at::Tensor placeholder(const c10::Storage& storage, const at::Tensor& parameter);

  ShardedGradient(const at::Tensor& parameter, const ShardSpec& spec,
                  const std::shared_ptr<Communicator>& comm);

  [[nodiscard]] const ShardSpec& spec() const { return spec_; }
  [[nodiscard]] at::ScalarType dtype() const { return options_.dtype().toScalarType(); }
  [[nodiscard]] std::int64_t first_own_element() const { return spec_.range(rank_).begin; }
  /// Throws a `UsageError` if the gradient has outlived its wrapper.
  [[nodiscard]] FlatShards shards() const;
  /// For a new wrapper that takes the gradient over, on the same ranks.
  void set_comm(const std::shared_ptr<Communicator>& comm) { comm_ = comm; }
  /// Whether it has the dtype, device and sizes that a new gradient of `parameter` would have.
  [[nodiscard]] bool suits(const at::Tensor& parameter) const;
  /// A placeholder for a copy of this gradient in another dtype or on another device.
  [[nodiscard]] at::Tensor convert(at::IntArrayRef sizes, const at::TensorOptions& options) const;
  /// This rank's range of the reduced gradient, in at least 32 bits: in the parameter's shape if
  /// it is the only owner, and flat otherwise. Throws a `UsageError` if some of it is still local.
  const at::Tensor& own();

  /// Where a reduction of `dtype` can write directly, which then needs no `add`. Undefined if the
  /// gradient has values already, or another dtype.
  at::Tensor direct_output(at::ScalarType dtype);
  /// Adds a reduced range. An undefined one stands for a reduction that has written to
  /// `direct_output`. If the gradient has values, the caller must do the `additions`.
  void add(const at::Tensor& range, PairLists& additions);
  /// For `count_samples`, when passes go on after a step without clearing: says that the values are
  /// a mean over `samples`.
  void carry(std::int64_t samples) { carried_samples_ = samples; }
  /// Rescales values that `carry` has marked, to be their part of a mean over `samples`.
  void reweigh(double samples);

  void clear();
  [[nodiscard]] bool is_clear() const { return !has_values_ && !local.defined(); }
  [[nodiscard]] std::int64_t times_cleared() const { return times_cleared_; }

  /// Collective. Multiplies the gradients by `inverse_scale`, and sets `found_inf` to 1 on all
  /// ranks if any has a value that is not finite. Some may be ordinary tensors.
  static void unscale(at::TensorList gradients, at::Tensor& found_inf,
                      const at::Tensor& inverse_scale);

  /// What this rank has accumulated and not yet sent: whole, or undefined.
  at::Tensor local;

 private:
  const at::Tensor& memory();

  const ShardSpec spec_;
  std::weak_ptr<Communicator> comm_;
  const int rank_;
  const c10::DimVector sizes_;
  at::TensorOptions options_;
  at::Tensor own_;
  /// If this is false the gradient is zero, whatever `own_` holds.
  bool has_values_ = false;
  std::int64_t carried_samples_ = 0;
  std::int64_t times_cleared_ = 0;
};

/// The sizes in which `rank` keeps its range of a tensor of `sizes`.
c10::DimVector own_sizes(at::IntArrayRef sizes, const ShardSpec& spec, int rank);

}  // namespace isograd

#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "comm/coalesced.h"
#include "compat/storage.h"

namespace isograd {

class Unsharder;

/// A parameter whose values are divided among ranks. It cannot be read while it is released.
///
/// The parameter keeps one storage, which has memory only while it is gathered, so the views that
/// autograd saved in forward have their values again in backward.
class ShardedParam {
 public:
  /// Belongs to the parameter's storage, so its values last as long as it does.
  struct Deed final : StorageOwner {
    std::shared_ptr<ShardedParam> weights;
    /// Null until a parallel model has the parameter.
    std::shared_ptr<Unsharder> unsharder;
    std::size_t unit = 0;
  };

  /// Null for an ordinary tensor.
  static Deed* deed_of(const at::Tensor& parameter);
  static ShardedParam* of(const at::Tensor& parameter);

  /// Local. Keeps this rank's range of `parameter`, which messages call `name`, and releases it.
  static void create(const at::Tensor& parameter, const std::string& name, const ShardSpec& spec,
                     std::shared_ptr<Communicator> comm);
  ShardedParam(const at::Tensor& parameter, const ShardSpec& spec,
               std::shared_ptr<Communicator> comm);

  /// Over the ranks of `comm`.
  [[nodiscard]] const ShardSpec& spec() const { return spec_; }
  [[nodiscard]] const std::shared_ptr<Communicator>& comm() const { return comm_; }
  /// This rank's range: flat, of the parameter's dtype and on its device.
  [[nodiscard]] const at::Tensor& own() const { return own_; }
  /// Local. The same, for a caller that will write to it. Throws a `UsageError` if the parameter
  /// is gathered.
  const at::Tensor& own_to_write();
  /// Runs before such a write, and may throw.
  void on_write(std::function<void()> action) { before_write_ = std::move(action); }
  /// Collective. Divides the values anew.
  void repartition(const ShardSpec& spec);

  /// New memory for all values, for `add_to_batch`.
  [[nodiscard]] at::Tensor allocate_unsharded() const;
  /// Adds this rank's part in a gather. `whole` is undefined on a rank that only sends.
  void add_to_batch(ShardBatcher& batcher, const at::Tensor& whole) const;
  /// Gives the parameter the values that have been gathered.
  void install(const at::Tensor& whole);
  /// Tells the allocator of the current stream's use of them.
  void record_stream() const;

  enum class Changes : std::uint8_t { IfAutogradSawAny, Expected };
  /// Keeps any changes to this rank's range, and frees the rest.
  void release(Changes changes);

 private:
  void keep_own_range(const at::Tensor& whole);

  ShardSpec spec_;
  const std::shared_ptr<Communicator> comm_;
  c10::DimVector sizes_;
  c10::DimVector strides_;
  c10::VariableVersion version_;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  at::Tensor own_;
  /// Laid out like the parameter. Undefined while it is released.
  at::Tensor gathered_;
  std::uint32_t gathered_version_ = 0;
  std::function<void()> before_write_;
};

/// Throws a `UsageError` unless the weights are divided among the ranks of `comm`.
void check_same_ranks(const ShardedParam& weights, const Communicator& comm);

}  // namespace isograd

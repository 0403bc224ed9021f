#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "gradients/backward.h"
#include "sharding/unshard_request.h"

namespace isograd {

/// What becomes of changes to the unsharded weights. Autograd does not see those through `.data`.
enum class WeightChanges : std::uint8_t { KeepIfAutogradSawAny, Keep, Discard };

/// Gathers the weights of a model's units, which it numbers. `UnshardScope` is its one user.
class UnitSource : public std::enable_shared_from_this<UnitSource> {
 public:
  /// Why a unit is entered: to compute with its weights, or to read or edit their exact values.
  enum class Purpose : std::uint8_t { Call, Edit };
  /// One call of a unit.
  struct Visit {
    std::size_t unit = 0;
    /// Its place among all visits, which is the same on all ranks.
    std::int64_t number = 0;
    /// Autograd's nodes from this number on were made during or after it.
    std::uint64_t first_node = 0;
    Precision precision = Precision::Stored;
    /// Set if the ranks compare their edits: what to subtract from the weights' checksum.
    std::optional<std::uint64_t> baseline;
    /// The ranks do not compare a visit that an abort has cut short.
    std::uint64_t earlier_aborts = 0;
  };

  virtual ~UnitSource() = default;

  /// The address of the unit's module, which is only compared with others.
  [[nodiscard]] virtual const void* identity(std::size_t unit) const = 0;
  /// False once a newer wrapper has taken all of the unit's parameters.
  [[nodiscard]] virtual bool has_parameters(std::size_t unit) const = 0;
  /// Local. The precision that a call of the unit would have now.
  virtual Precision precision_of_call(std::size_t unit) = 0;
  /// Makes the unit's weights usable on the current stream, until `leave`. Collective, except
  /// inside another visit to the same unit.
  virtual Visit enter(std::size_t unit, Purpose purpose) = 0;
  /// Comes before the `leave` of a visit whose purpose is to edit, and is collective if its `enter`
  /// was. Throws a `UsageError` on all ranks if their weights differ.
  virtual void agree_on_edits(Visit& visit) = 0;
  /// Local. A backward pass that reaches one of `outputs` unshards the weights again.
  virtual void leave(const Visit& visit, std::span<const at::Tensor> outputs,
                     WeightChanges changes) = 0;
  /// Local. A call of a unit has thrown.
  virtual void abort_forward() = 0;

 protected:
  /// Keeps a unit unsharded for the nodes of one visit, in one of autograd's tasks.
  struct BackwardUse {
    Visit visit;
    int task = 0;
    /// With `create_graph`, a later backward will use the weights with no hook to say so.
    bool creates_graph = false;
  };

  /// These count a unit's users. They run under `mutex_`.
  virtual void unshard_for_backward(const Visit& visit) = 0;
  virtual void reshard(std::size_t unit) = 0;

  /// When backward reaches one of `outputs`, the visit's unit is unsharded again. It stays so until
  /// autograd has gone on to nodes that are older than the visit's.
  void watch_outputs(const Visit& visit, std::span<const at::Tensor> outputs, Rethrow rethrow);
  void end_backward_uses(c10::function_ref<bool(const BackwardUse&)> ends);

  std::recursive_mutex mutex_;

 private:
  void on_backward_reaches(const Visit& visit, std::uint64_t node);

  std::vector<BackwardUse> backward_uses_;
  /// The last of autograd's tasks whose end has been set to end its uses.
  int watched_task_ = -1;
};

/// A part of the owner of a sharded parameter's storage.
class UnitMember {
 public:
  /// The source is null if there is none yet.
  using Unit = std::pair<std::shared_ptr<UnitSource>, std::size_t>;

  /// Null for an ordinary tensor.
  static const UnitMember* of(const at::Tensor& parameter);

  virtual ~UnitMember() = default;
  [[nodiscard]] virtual Unit home() const = 0;
  /// Local, during a visit. A copy of `entry`, which is on this storage, for a `state_dict`.
  [[nodiscard]] virtual at::Tensor lend(const at::Tensor& entry) const = 0;
};

}  // namespace isograd

#pragma once

// Level 3. A unit is a module that the user has listed in `shard_parameters`. Its weights are
// unsharded, that is all-gathered, while it is in use, and resharded afterwards:
//
//  1. Forward calls `enter` before the unit and `leave` after it, which hooks its outputs.
//  2. When backward reaches such an output, the hook unshards the unit again. It stays so until
//     autograd has gone on to nodes that are older than the unit's.
//  3. `end_pass` reshards what is left, and serves the other ranks until they have ended too.
//
// Before each all-gather the ranks exchange what they need. In forward that must be the same unit.
// In backward their graphs may differ, so a rank sends its ranges for the others' requests until
// its own is met. Full gradient buckets are sent at these exchanges, which gives one order of
// launches.

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/coalesced.h"
#include "gradients/reducer.h"
#include "sharding/sharded_param.h"

namespace isograd {

/// Unshards and reshards the units of one model. Thread-safe.
class Unsharder final : public BucketGate, public std::enable_shared_from_this<Unsharder> {
 public:
  struct UnitParameters {
    /// The module's address, which is only compared with others.
    const void* identity = nullptr;
    std::string name;
    /// Each has a `ShardedParam`.
    std::vector<at::Tensor> parameters;
  };
  /// One call of a unit.
  struct Visit {
    std::size_t unit = 0;
    /// Its place among all visits, which is the same on all ranks.
    std::int64_t number = 0;
    /// Autograd's nodes from this number on were made during or after it.
    std::uint64_t first_node = 0;
  };

  /// Collective. The parameters keep the result alive. It prefetches if `reducer` overlaps.
  static std::shared_ptr<Unsharder> create(const std::vector<UnitParameters>& units,
                                           Communicator& parent,
                                           const std::shared_ptr<Reducer>& reducer);
  Unsharder(std::shared_ptr<Communicator> comm, const std::shared_ptr<Reducer>& reducer);

  [[nodiscard]] const Communicator& comm() const { return *comm_; }
  [[nodiscard]] const void* identity(std::size_t unit) const { return units_[unit].identity; }

  /// Collective. Makes the unit's weights usable on the current stream, until `leave`.
  Visit enter(std::size_t unit);
  /// Local. A backward pass that reaches one of `outputs` unshards the weights again.
  void leave(const Visit& visit, std::span<const at::Tensor> outputs,
             ShardedParam::Changes changes);

  void end_pass() override;
  void abort_pass() override;

 private:
  /// Why a rank has come to an exchange.
  enum class Reason : std::int64_t { Forward, Backward, EndOfPass, Aborted };
  struct UnshardRequest {
    Reason reason = Reason::EndOfPass;
    std::int64_t unit = -1;
    /// Requests in backward are met from the latest visit down.
    std::int64_t visit = 0;
    std::int64_t lacks_weights = 0;
    std::size_t ready_buckets = 0;

    [[nodiscard]] bool same_as(const UnshardRequest& other) const {
      return reason == other.reason && unit == other.unit;
    }
  };
  using Requests = std::vector<UnshardRequest>;
  struct Unit {
    const void* identity = nullptr;
    std::string name;
    std::vector<std::shared_ptr<ShardedParam>> params;
    /// How many calls of `unshard` have had no `reshard` yet.
    int users = 0;
    bool is_unsharded = false;
    bool edited = false;
    /// Where the weights were gathered, on an accelerator.
    std::optional<c10::Stream> stream;
    /// For prefetching: the unit that all ranks needed after this one, in forward and in backward.
    std::array<std::optional<std::size_t>, 2> next;
  };
  /// Keeps a unit unsharded for the nodes of one visit, in one of autograd's tasks.
  struct BackwardUse {
    Visit visit;
    int task = 0;
    /// With `create_graph`, a later backward will use the weights with no hook to say so.
    bool creates_graph = false;
  };
  struct Prefetch {
    std::size_t unit = 0;
    std::vector<at::Tensor> outputs;
    std::vector<CoalescedWork> works;
  };

  void unshard(Reason reason, const Visit& visit);
  void reshard(std::size_t unit);
  void on_backward_reaches(const Visit& visit, std::uint64_t node);
  void end_backward_uses(c10::function_ref<bool(const BackwardUse&)> ends);

  /// Takes part in exchanges, and in the all-gathers that they choose, until `own` is met.
  void negotiate(UnshardRequest own, const std::vector<at::Tensor>& outputs);
  [[nodiscard]] const UnshardRequest& choose(const Requests& requests) const;
  void prefetch_next(const Requests& requests);

  /// Memory for the unit's all-gather, or none if it is unsharded already.
  static std::vector<at::Tensor> allocate_outputs(const Unit& unit);
  /// With no `outputs`, this rank only sends.
  static ShardBatcher batches_of(const Unit& unit, const std::vector<at::Tensor>& outputs);
  void all_gather(Unit& unit, const std::vector<at::Tensor>& outputs);
  static void install(Unit& unit, const std::vector<at::Tensor>& outputs);
  /// Waits for the prefetch, if there is one, and returns its outputs.
  std::vector<at::Tensor> end_prefetch();
  void prepare_write(std::size_t unit);

  const std::shared_ptr<Communicator> comm_;
  const std::weak_ptr<Reducer> reducer_;
  const std::shared_ptr<Step> step_;
  const bool prefetches_;
  const Rethrow rethrow_;
  std::vector<Unit> units_;

  std::recursive_mutex mutex_;
  std::int64_t visits_ = 0;
  std::vector<BackwardUse> backward_uses_;
  /// The last of autograd's tasks whose end has been set to end its uses.
  int watched_task_ = -1;
  /// What all ranks requested in the last exchange, if they agreed.
  std::optional<UnshardRequest> last_;
  std::optional<Prefetch> prefetch_;
  /// Whether another rank's abort has ended this pass's exchanges.
  bool heard_abort_ = false;
};

}  // namespace isograd

#pragma once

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

/// Gathers the weights of a model's listed modules, its units, while they are in use. Thread-safe.
///
/// Before each use the ranks exchange what they need. In forward that must be the same unit. In
/// backward their graphs may differ, so a rank sends its ranges for any other's need, until its own
/// is met or all have reached the end of the pass.
class Unsharder final : public std::enable_shared_from_this<Unsharder> {
 public:
  struct Module {
    /// Only compared with others.
    const void* identity = nullptr;
    std::string name;
    /// They have `ShardedParam`.
    std::vector<at::Tensor> parameters;
  };
  /// One use of a unit.
  struct Visit {
    std::size_t unit = 0;
    /// Its place among all visits, which is the same on all ranks.
    std::int64_t number = 0;
    /// The sequence number from which autograd's nodes belong to it.
    std::uint64_t first_node = 0;
  };

  /// Collective. The parameters keep the result alive. It prefetches if `reducer` overlaps.
  static std::shared_ptr<Unsharder> create(const std::vector<Module>& modules, Communicator& parent,
                                           const std::shared_ptr<Reducer>& reducer);
  Unsharder(std::shared_ptr<Communicator> comm, const std::shared_ptr<Reducer>& reducer);

  [[nodiscard]] const Communicator& comm() const { return *comm_; }
  [[nodiscard]] const void* identity(std::size_t unit) const { return units_[unit].identity; }

  /// Collective. Makes the unit's weights usable on the current stream, until `leave`.
  Visit enter(std::size_t unit);
  /// Local. A backward pass that reaches one of `outputs` gathers the weights again.
  void leave(const Visit& visit, std::span<const at::Tensor> outputs,
             ShardedParam::Changes changes);

  /// As those of `Sharding`.
  void end_pass();
  void abort_pass();

 private:
  enum class Need : std::uint8_t { Forward, Backward, Nothing, Aborted };
  /// Plain integers, which travel as they lie.
  struct Request {
    std::int64_t need = 0;
    std::int64_t unit = -1;
    /// Backward needs are met from the highest down.
    std::int64_t visit = 0;
    std::int64_t lacks_weights = 0;
    std::int64_t ready_buckets = 0;

    [[nodiscard]] bool is(Need other) const { return need == static_cast<std::int64_t>(other); }
    [[nodiscard]] bool same_as(const Request& other) const {
      return need == other.need && unit == other.unit;
    }
  };
  struct Unit {
    const void* identity = nullptr;
    std::string name;
    std::vector<std::shared_ptr<ShardedParam>> weights;
    int holds = 0;
    bool gathered = false;
    bool edited = false;
    /// Where the weights were gathered, on an accelerator.
    std::optional<c10::Stream> stream;
    /// Which unit all ranks needed next, after they last needed this one in forward and backward.
    std::array<std::optional<std::size_t>, 2> next;
  };
  /// Keeps a unit gathered for a visit's nodes.
  struct BackwardHold {
    Visit visit;
    int task = 0;
    /// The pass builds a graph, whose own backward will use the weights with no hook to say so.
    bool lasting = false;
  };
  struct Prefetch {
    std::size_t unit = 0;
    std::vector<at::Tensor> gathered;
    std::vector<ShardWork> works;
  };

  void unshard(Need need, const Visit& visit);
  void reshard(std::size_t unit);
  void reach(const Visit& visit, std::uint64_t node);
  template <typename Predicate>
  void end_holds(Predicate ends);

  void negotiate(Request own);
  static std::vector<Request> exchange(const CallScope& scope, const Request& own);
  [[nodiscard]] const Request& choose(const std::vector<Request>& requests) const;
  [[nodiscard]] std::string describe(const Request& request) const;
  void look_ahead(const std::vector<Request>& requests);

  /// With no `gathered`, this rank only sends.
  static ShardBatcher add_to_batch(const Unit& unit, std::vector<at::Tensor>* gathered);
  void gather(Unit& unit, std::vector<at::Tensor>* gathered);
  static void install(Unit& unit, const std::vector<at::Tensor>& gathered);
  std::vector<at::Tensor> end_prefetch();
  void prepare_write(std::size_t unit);

  const std::shared_ptr<Communicator> comm_;
  const std::weak_ptr<Reducer> reducer_;
  const bool prefetches_;
  const Rethrow rethrow_;
  std::vector<Unit> units_;

  std::recursive_mutex mutex_;
  std::int64_t visits_ = 0;
  std::vector<BackwardHold> backward_holds_;
  /// The last of autograd's tasks that was told to end its holds.
  int followed_task_ = -1;
  /// What all ranks needed in the last exchange, if they agreed.
  std::optional<Request> last_;
  std::optional<Prefetch> prefetch_;
  /// Whether another rank's abort has ended this pass's exchanges.
  bool heard_abort_ = false;
};

}  // namespace isograd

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
// launches. A rank that has run out of batches requests nothing, and only sends. On a device, a
// steady step leaves most exchanges out: see `ExchangeScripts`.
//
// A rank keeps only its own range of gathered weights, so an edit in place takes effect only if all
// ranks make the same one. The exchanges therefore compare checksums too.
//
// With a `param_dtype`, a call gathers the weights in that dtype. A block that reads or edits them
// gathers them as they are stored, and so do the calls inside it. A unit has one precision at a
// time.

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "comm/coalesced.h"
#include "gradients/reducer.h"
#include "sharding/exchange_scripts.h"
#include "sharding/sharded_param.h"

namespace isograd {

/// Unshards and reshards the units of one model. Thread-safe.
class Unsharder final : public BucketGate, public UnitSource {
 public:
  struct UnitParameters {
    /// The module's address, which is only compared with others.
    const void* identity = nullptr;
    std::string name;
    /// Each has a `ShardedParam`.
    std::vector<at::Tensor> parameters;
    /// As in the names of its parameters. `name` is for sentences.
    std::string path;
  };

  /// Collective. The parameters keep the result alive. It prefetches if `reducer` overlaps.
  static std::shared_ptr<Unsharder> create(const std::vector<UnitParameters>& units,
                                           Communicator& parent,
                                           const std::shared_ptr<Reducer>& reducer);
  Unsharder(std::shared_ptr<Communicator> comm, const std::shared_ptr<Reducer>& reducer,
            std::size_t pool_bytes);

  [[nodiscard]] const Communicator& comm() const { return *comm_; }
  [[nodiscard]] const void* identity(std::size_t unit) const override {
    return units_[unit].identity;
  }
  [[nodiscard]] bool has_parameters(std::size_t unit) const override {
    return !units_[unit].params.empty();
  }

  Precision precision_of_call(std::size_t unit) override;
  Visit enter(std::size_t unit, Purpose purpose) override;
  /// After any other visit, the next exchange throws the error about different edits.
  void agree_on_edits(Visit& visit) override;
  void leave(const Visit& visit, std::span<const at::Tensor> outputs,
             ShardedParam::Changes changes) override;
  /// As `Reducer::abort_forward`.
  void abort_forward() override;

  /// Local, during a visit. As `WeightCopies::lend`.
  at::Tensor lend(ShardedParam& param);

  void end_pass() override;
  void abort_pass() override;
  Shadowed shadow() override;
  bool is_in_forward() override;

 private:
  using Reason = UnshardRequest::Reason;
  using Requests = std::vector<UnshardRequest>;
  struct Unit {
    const void* identity = nullptr;
    std::string name;
    std::string path;
    std::vector<std::shared_ptr<ShardedParam>> params;
    /// How many calls of `unshard` have had no `reshard` yet.
    int users = 0;
    /// How many of those are visits, as opposed to uses in backward.
    int open_visits = 0;
    /// How often the ranks have met to call it.
    std::uint64_t calls = 0;
    /// The `copy_edits` of a request that an abort may cut short, so that the next repeats them.
    std::uint64_t uncompared_copy_edits = 0;
    bool is_unsharded = false;
    /// That of its users.
    Precision precision = Precision::Stored;
    ShardedParam::Changes changes = ShardedParam::Changes::KeepIfAutogradSawAny;
    /// Where the weights were gathered, on an accelerator.
    std::optional<c10::Stream> stream;
    /// For prefetching: the unit that all ranks needed after this one, in forward and in backward.
    std::array<std::optional<std::size_t>, 2> next;
  };
  struct Prefetch {
    std::size_t unit = 0;
    Precision precision = Precision::Stored;
    std::vector<at::Tensor> outputs;
    std::vector<CoalescedWork> works;
    /// Why there are no outputs.
    std::exception_ptr failure;
  };

  void unshard(Reason reason, const Visit& visit);
  void unshard_for_backward(const Visit& visit) override { unshard(Reason::Backward, visit); }
  void reshard(std::size_t unit) override;

  /// Takes part in exchanges until `own` is met.
  void negotiate(const UnshardRequest& own, const std::vector<at::Tensor>& outputs);
  /// One exchange, and the all-gather that it chooses. Returns the request that it has met.
  UnshardRequest exchange(UnshardRequest own, const std::vector<at::Tensor>& outputs);
  /// Adds to a request what this rank's state says.
  void complete(UnshardRequest& own) const;
  /// Launches what the running script has next, in place of an exchange.
  void play_next(const std::vector<at::Tensor>& outputs);
  /// Plays the rest of the running script, if there is one, for the other ranks.
  void leave_script();
  /// The other ranks count on the rest of the exchange, so a lack of memory is only noted here.
  /// Once that is over, `throw_bucket_failure` throws it.
  void send_buckets(std::size_t end);
  void throw_bucket_failure();
  /// A pipeline's ranks join after each of its actions, so they follow no scripts.
  [[nodiscard]] bool is_in_pipeline() const { return step_ != Step::automatic(); }
  [[nodiscard]] std::int64_t device_launches() const;
  [[nodiscard]] const UnshardRequest& choose(const Requests& requests) const;
  void compare_edits(const Requests& requests, const UnshardRequest& chosen);
  /// Searches the parameter's copies. `apply_copy_edits` then writes what it has found.
  void collect_copy_edit(ShardedParam& param);
  /// The same for all of a unit. Returns its `copy_edits`.
  std::uint64_t collect_copy_edits(const Unit& unit);
  void apply_copy_edits();
  /// Whether this call of the unit looks for edits.
  static bool is_check_due(const Unit& unit);
  static std::uint64_t checksum_of(const Unit& unit);
  /// `agreed` says whether `now` is the request of all running ranks.
  void prefetch_next(const UnshardRequest& now, bool agreed);

  /// Memory for the unit's all-gather, or none if it is unsharded already.
  [[nodiscard]] std::vector<at::Tensor> allocate_outputs(const Unit& unit,
                                                         Precision precision) const;
  /// With no `outputs`, this rank only sends.
  static ShardBatcher batches_of(const Unit& unit, Precision precision,
                                 const std::vector<at::Tensor>& outputs);
  void all_gather(Unit& unit, Precision precision, const std::vector<at::Tensor>& outputs);
  std::vector<CoalescedWork> start_all_gather(const Unit& unit, Precision precision,
                                              const std::vector<at::Tensor>& outputs);
  static void install(Unit& unit, const std::vector<at::Tensor>& outputs);
  /// Waits for the prefetch, if there is one, and returns its outputs.
  std::vector<at::Tensor> end_prefetch();
  void prepare_access(std::size_t unit, ShardedParam& param, ShardedParam::Access access);

  const std::shared_ptr<Communicator> comm_;
  /// For the gathered weights. The other ranks copy this rank's range from there.
  const TensorPool pool_;
  const std::weak_ptr<Reducer> reducer_;
  const std::shared_ptr<Step> step_;
  const bool prefetches_;
  const bool compares_edits_;
  const bool has_param_dtype_;
  const Rethrow rethrow_;
  std::vector<Unit> units_;

  std::int64_t visits_ = 0;
  std::uint64_t aborts_ = 0;
  /// What all ranks requested in the last exchange, if they agreed.
  std::optional<UnshardRequest> last_;
  std::optional<Prefetch> prefetch_;
  ExchangeScripts scripts_;
  /// For the next request.
  bool drops_scripts_ = false;
  /// The `device_launches` at the end of the last exchange.
  std::int64_t launches_after_exchange_ = 0;
  std::exception_ptr bucket_failure_;
  /// Whether this rank aborts after the last exchange of a pass, when the others no longer listen.
  bool aborts_after_pass_ = false;
  /// Whether another rank's abort has ended this pass's exchanges.
  bool heard_abort_ = false;
  /// Whether a rank at the last exchange had run out of batches.
  bool any_has_joined_ = false;
  /// The `edits` of the next request, and the units that they come from.
  std::uint64_t edits_ = 0;
  std::set<std::size_t> checked_units_;
  std::vector<std::pair<ShardedParam*, at::Tensor>> copy_edits_;
};

}  // namespace isograd

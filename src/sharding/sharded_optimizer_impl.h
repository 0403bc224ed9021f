#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "comm/coalesced.h"
#include "sharding/local_optimizer.h"
#include "sharding/partitioner.h"
#include "sharding/sharded_param.h"

namespace isograd {

/// What a loss scaler has found out about a step's gradients.
struct LossScale {
  /// They are divided by it.
  double scale = 1;
  /// If any rank says so, all skip the step.
  bool overflow = false;
};

/// A sharded optimizer: each rank updates its ranges of the parameters, and has state only for
/// those. A gradient may be whole or sharded, and so may the weights. One thread at a time.
class ShardedOptimizerImpl final : public Optimizer {
 public:
  /// Collective. `outer` is the user's optimizer, whose groups and settings this one follows; its
  /// state is not used. Call `follow_groups` next.
  ShardedOptimizerImpl(std::shared_ptr<Optimizer> outer, LocalOptimizerFactory local_factory,
                       Communicator& parent);

  /// Takes in the groups that the front has got since the last call, and is collective if there are
  /// any. The other collective calls begin with it.
  void follow_groups();
  /// How many parameters it has.
  [[nodiscard]] std::size_t size() const { return entries_.size(); }

  /// Collective.
  void step(const LossScale& loss_scale = {});
  /// Collective. The joint norm of the gradients, or of those of `counted`. It is on the
  /// parameters' device, for which the host does not wait.
  at::Tensor gradient_norm(double norm_type,
                           const std::optional<std::vector<at::Tensor>>& counted = std::nullopt);
  /// Local. Scales the gradients so that `norm` would become at most `max_norm`.
  void clip(const at::Tensor& norm, double max_norm);
  /// Local. For a front that is going away.
  void detach_outer() { outer_.reset(); }
  /// Changes with the state.
  [[nodiscard]] std::uint64_t revision() const { return revision_; }

  [[nodiscard]] std::string kind() const override { return local_factory_.kind; }
  [[nodiscard]] std::vector<Group> groups() const override;
  void set_settings(std::size_t group, const Fields& settings) override;
  [[nodiscard]] std::vector<Fields> states() const override;
  void set_states(std::vector<Fields> states) override;
  [[nodiscard]] std::optional<ShardSpec> spec_of(const at::Tensor& parameter) const override;
  [[nodiscard]] std::shared_ptr<Communicator> comm() const override { return comm_; }

 private:
  struct Entry {
    at::Tensor parameter;
    ShardSpec spec;
    /// Those of this rank's range.
    c10::DimVector sizes;
    /// What the rule takes for the parameter: the range itself, or `master`. Only an owner has one.
    at::Tensor slice;
    /// The range in 32 bits, of a narrower parameter that is trained.
    at::Tensor master;
    bool updated = false;
  };
  /// A group of the front, as it was last seen.
  struct Followed {
    /// With any repeats.
    std::vector<at::Tensor> given;
    std::vector<at::Tensor> parameters;
    Fields settings;
    /// Of the settings, as `describe` gives them.
    std::size_t hash = 0;
  };
  /// A parameter's values, for one update.
  struct Weights {
    /// Plain. Undefined for split weights, and a copy if the parameter has other strides.
    at::Tensor whole;
    /// Undefined if this rank has no range of `whole`.
    at::Tensor own;
  };

  static constexpr const char* kSameOptimizer =
      "Give it the same parameters and settings on every rank, and step its scheduler on all.";

  void add_groups(const std::vector<Group>& groups);
  void follow_settings(std::size_t group, const Fields& settings);
  static std::vector<std::string> describe_settings(std::size_t group, const Fields& settings);

  /// Returns whether any rank has seen an overflow.
  [[nodiscard]] bool agree_on_step(const CallScope& scope, const LossScale& loss_scale) const;
  [[nodiscard]] std::vector<std::string> describe_step(const LossScale& loss_scale) const;
  void look_for_unequal_gradients(const CallScope& scope) const;
  /// Gives a narrow parameter its master, from `own`, unless it has one.
  static void widen(Entry& entry, const at::Tensor& own);
  /// Brings the slice up to date with the parameter. Collective for weights with another split.
  Weights open(Entry& entry) const;
  [[nodiscard]] at::Tensor own_gradient(const Entry& entry) const;

  std::shared_ptr<Optimizer> outer_;
  const LocalOptimizerFactory local_factory_;
  const std::shared_ptr<Communicator> comm_;
  const int rank_;
  Partitioner partitioner_;
  std::unique_ptr<LocalOptimizer> local_;
  std::vector<Followed> followed_;
  /// In the order of the groups.
  std::vector<Entry> entries_;
  ska::flat_hash_map<const c10::TensorImpl*, std::size_t> indices_;
  std::uint64_t revision_ = 0;
  bool has_stepped_ = false;
};

}  // namespace isograd

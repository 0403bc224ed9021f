#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "sharding/group_tracker.h"
#include "sharding/local_optimizer.h"
#include "sharding/param_shard.h"
#include "sharding/partitioner.h"

namespace isograd {

/// What a loss scaler has found out about a step's gradients.
struct LossScale {
  /// The gradients are divided by it.
  double scale = 1;
  /// If any rank says so, all skip the step.
  bool overflow = false;
};

/// The sharded optimizer of both languages. The user holds the outer optimizer, which has the
/// groups and their settings but no state. A local optimizer updates this rank's ranges of the
/// parameters, and has state only for those. Gradients and weights may be whole or sharded. One
/// thread at a time.
class ShardedOptimizerImpl final : public Optimizer {
 public:
  /// Collective. Call `follow_groups` next.
  ShardedOptimizerImpl(std::shared_ptr<Optimizer> outer, LocalOptimizerFactory local_factory,
                       Communicator& parent);

  /// Takes in the outer optimizer's settings and any new groups, which it partitions and enters in
  /// their parameters' layouts. Collective if there are new groups. Other collective calls begin
  /// with it.
  void follow_groups();
  /// Each once, in the order of the groups.
  [[nodiscard]] std::vector<at::Tensor> parameters() const;
  /// In the same order.
  [[nodiscard]] const std::vector<ParamShard>& shards() const { return shards_; }
  /// Local. Called when the outer optimizer is destroyed.
  void detach_outer() { outer_.reset(); }
  /// Changes whenever the state does.
  [[nodiscard]] std::uint64_t revision() const { return revision_; }

  /// Collective. Updates this rank's ranges, and all-gathers the weights that are not sharded.
  /// An `edit` runs in place of the local optimizer's step. It may change any slice, and sees no
  /// gradients.
  void step(const LossScale& loss_scale = {}, const std::function<void()>& edit = nullptr);
  /// Collective. The norm of all gradients, or of those of `only`. It is on the parameters' device,
  /// for which the host does not wait.
  at::Tensor gradient_norm(double norm_type,
                           std::optional<std::vector<at::Tensor>> only = std::nullopt);
  /// Local. Scales the gradients so that `norm` would become at most `max_norm`.
  void clip(const at::Tensor& norm, double max_norm) const;

  [[nodiscard]] std::string kind() const override { return local_factory_.kind; }
  [[nodiscard]] std::vector<ParamGroup> groups() const override;
  void set_settings(std::size_t group, const Fields& settings) override;
  [[nodiscard]] std::vector<Fields> states() const override;
  void set_states(std::vector<Fields> states) override;
  [[nodiscard]] std::shared_ptr<Communicator> comm() const override { return comm_; }

 private:
  void add_groups(const std::vector<ParamGroup>& groups);
  void require_same(const char* purpose, std::string first_line,
                    const std::vector<std::string>& lines) const;
  /// Fails the job unless all ranks are about to make the same update. Returns whether they skip
  /// it.
  [[nodiscard]] bool agree_on_update(const LossScale& loss_scale) const;
  void warn_if_gradients_differ() const;
  /// Local. Throws a `UsageError` if two parameters share memory that the update would write to.
  void refuse_aliases();

  std::shared_ptr<Optimizer> outer_;
  const LocalOptimizerFactory local_factory_;
  const std::shared_ptr<Communicator> comm_;
  Partitioner partitioner_;
  GroupTracker groups_;
  std::unique_ptr<LocalOptimizer> local_;
  std::vector<ParamShard> shards_;
  std::vector<LayoutEntry> layout_entries_;
  std::uint64_t revision_ = 0;
  /// Of the parameters' addresses and gradients, when `refuse_aliases` last found nothing.
  std::size_t checked_addresses_ = 0;
  bool has_stepped_ = false;
};

}  // namespace isograd

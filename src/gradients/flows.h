#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "gradients/flow.h"
#include "gradients/sharded_flow.h"

namespace isograd {

/// Gives each of a model's gradients to the one flow that owns it: the sharded one if its
/// parameter has a split. The methods are those of the flows.
class Flows {
 public:
  /// Collective if there is a split.
  Flows(const std::vector<at::Tensor>& parameters,
        const std::vector<std::optional<ShardSpec>>& specs,
        const std::shared_ptr<Communicator>& comm, GradientFlow::Options options);

  void set_hook(BucketHook hook) { whole_->set_hook(std::move(hook)); }

  void begin_pass(GradientFlow::Pace pace);
  void open(const StepSummary& opening, Divisor divisor);
  void before_gradient(std::size_t parameter, const at::Tensor& gradient);
  void after_gradient(std::size_t parameter);
  /// From here on the plan no longer fits the model. Gradients stay where autograd puts them, for
  /// the next flows to take over, and the buckets leave blank.
  void suspend() { suspended_ = true; }
  [[nodiscard]] bool is_suspended() const { return suspended_; }
  void include_all();
  void clear_stale();

  /// For ranks that agree, during a pass, on when sharded buckets leave.
  [[nodiscard]] std::size_t ready() const;
  void send_agreed(std::size_t count);

  void flush();
  void flush_anything();
  void vote(StepSummary& summary) const;
  void complete(const StepSummary& result, double divisor);
  void abort(Clearing clearing);

  [[nodiscard]] bool is_open() const { return whole_->is_open(); }
  [[nodiscard]] bool has_early_buckets() const;

 private:
  /// Each parameter's place in a ballot, where those of the sharded flow come last.
  std::vector<std::size_t> places_;
  std::size_t first_sharded_ = 0;
  std::optional<GradientFlow> whole_;
  std::optional<ShardedFlow> sharded_;
  bool suspended_ = false;
};

}  // namespace isograd

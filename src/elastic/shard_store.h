#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "elastic/ownership.h"
#include "gradients/model.h"
#include "sharding/optimizer.h"

namespace isograd::elastic {

/// The user's optimizer.
struct PlainOptimizer {
  /// What is known of its class.
  enum class Kind : std::uint8_t {
    /// SGD, Adam or AdamW. Fused kernels update ranges in its place, and it keeps no state.
    Fused,
    /// It updates each parameter by itself, so each rank can run it on some whole tensors.
    PerTensor,
    /// It may need all parameters at once.
    Unknown,
  };

  std::shared_ptr<Optimizer> view;
  std::function<void()> step;
  Kind kind = Kind::Unknown;
};

/// A flat range of one parameter that this rank keeps up to date.
struct Piece {
  Range range;
  /// Only at level 3. Below that they lie in the parameter.
  at::Tensor weights;
  /// Under fused kernels each tensor but the step is a flat range too.
  Fields state;
  /// The step's gradient, in at least 32 bits. Undefined until one has come.
  at::Tensor gradient;
};

struct ManagedParam {
  at::Tensor parameter;
  std::string name;
  /// Its group in the optimizer, if it has one.
  std::optional<std::size_t> group;
  bool was_frozen = false;
  /// How many steps were done after its last update.
  std::int64_t last_update = 0;
  /// Gives each element its *owner*, which sums its gradient and writes it to checkpoints.
  ShardSpec spec;
  std::vector<Piece> pieces;

  /// The first that has all of `range`, which must exist.
  [[nodiscard]] Piece& piece_with(Range range);
  [[nodiscard]] at::TensorOptions gradient_options() const;
};

std::vector<Fields> settings_of(const std::vector<Optimizer::ParamGroup>& groups);

/// The part of `whole`, which stands for the range `outer`, that stands for `inner`.
at::Tensor part_of(const at::Tensor& whole, Range outer, Range inner);

/// What this rank has of the training state, and where in a generation each part belongs.
///
/// Every owner has a *backup*: another rank that gets the same gradients and runs the same updates.
/// At level 0 every rank has everything.
class ShardStore {
 public:
  /// Throws a `UsageError` for what the trainer cannot train. It starts with no pieces.
  ShardStore(const Model& model, PlainOptimizer optimizer, int level);

  [[nodiscard]] int level() const { return level_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(backups_.size()); }
  [[nodiscard]] c10::Device device() const { return snapshot_.device(); }
  [[nodiscard]] const std::vector<at::Tensor>& parameters() const { return snapshot_.parameters(); }
  [[nodiscard]] std::vector<ManagedParam>& params() { return params_; }
  [[nodiscard]] const PlainOptimizer& optimizer() const { return optimizer_; }
  [[nodiscard]] bool is_fused() const { return optimizer_.kind == PlainOptimizer::Kind::Fused; }
  /// For each of the optimizer's states, in its order, the index of the parameter.
  [[nodiscard]] const std::vector<std::size_t>& state_order() const { return state_order_; }

  /// Lines that are equal for equal models and optimizers.
  [[nodiscard]] std::vector<std::string> describe() const;
  /// Throws a `UsageError` if the model or the optimizer has other parameters than at first.
  /// Otherwise returns the settings of the optimizer's groups.
  [[nodiscard]] std::vector<Fields> checked_settings(const Model& model) const;

  /// Divides the parameters among ranks on these `hosts`. It moves no piece.
  void lay_out(int rank, std::span<const std::string> hosts);
  [[nodiscard]] int backup_of(int owner) const { return backups_[owner]; }
  /// The ranges that `rank` must have.
  [[nodiscard]] std::vector<Range> ranges_of(const ManagedParam& param, int rank) const;
  /// Whether each rank updates all weights that it needs whole.
  [[nodiscard]] bool updates_all_weights() const {
    return level_ == 0 || level_ == 3 || size() <= 2;
  }

  /// Makes each parameter one piece, with these of the optimizer's states.
  void take_whole(std::vector<Fields> states);
  /// Replaces the pieces with the ranges that this rank owns. They have no state, and their weights
  /// are arbitrary.
  void make_blank();
  /// Takes a state as `Optimizer::set_states` does.
  [[nodiscard]] Fields as_piece_state(const ManagedParam& param, Fields state) const;
  /// Whether the tensor of this field is a range of the parameter's elements.
  [[nodiscard]] bool is_range_field(const std::string& name) const {
    return is_fused() && name != "step";
  }

  /// Unless it is fused, the optimizer has the state while it trains. The pieces have it from
  /// `pull` until `push`.
  void pull_states();
  void push_states();

 private:
  ParameterSnapshot snapshot_;
  PlainOptimizer optimizer_;
  int level_;
  std::vector<ManagedParam> params_;
  std::vector<std::size_t> state_order_;
  std::vector<Optimizer::ParamGroup> first_groups_;
  int rank_ = 0;
  std::vector<int> backups_{0};
  bool is_pushed_ = false;
};

}  // namespace isograd::elastic

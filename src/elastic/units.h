#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/call_scope.h"
#include "elastic/shard_store.h"
#include "sharding/sharded_model.h"
#include "sharding/unit_source.h"

namespace isograd::elastic {

/// Level 3 under the trainer. The parameters' storages are sealed except while their unit is in
/// use, as under `Unsharder`. But each rank asks for units by itself, in any order. Thread-safe.
class Units final : public UnitSource {
 public:
  /// Returns the whole weights of a unit. It has the ranks call `serve`.
  using Fetch = std::function<std::vector<at::Tensor>(std::size_t unit)>;

  /// The model itself is a unit too, for the parameters that no listed one has alone. `store` must
  /// last until `detach`.
  Units(ShardStore& store, const Model& model, std::vector<UnitSpec> listed, const void* root,
        Fetch fetch, Rethrow rethrow);

  [[nodiscard]] std::vector<std::string> describe() const;
  /// Frees the parameters' own memory.
  void seal();
  /// Shows this rank's ranges to checkpoints, after its pieces have changed. `withdraw` comes
  /// first.
  void publish(const std::shared_ptr<Communicator>& comm);
  void withdraw();
  /// Only while this is set may a checkpoint be loaded into the ranges.
  void set_writable(bool is_writable) { is_writable_ = is_writable; }
  /// For the end of the trainer. Any later use of a unit throws.
  void detach();

  /// Memory for `serve`.
  [[nodiscard]] std::vector<at::Tensor> allocate(std::size_t unit) const;
  /// Collective. All-gathers a unit into `outputs`, which are empty on a rank that only sends.
  void serve(const CallScope& scope, std::size_t unit,
             const std::vector<at::Tensor>& outputs) const;

  /// Between these the model's own unit stays gathered, and an edit to any unit is an error.
  void begin_step();
  void end_step();
  /// Ends the uses that a backward pass has left. Throws a `UsageError` for an edit during a step.
  void end_pass();
  /// Whether the program is inside a unit's call, or inside `gathered`.
  [[nodiscard]] bool is_in_use();
  /// A checksum of the edits since `forget_edits`, for a comparison between the ranks.
  [[nodiscard]] std::uint64_t edits() const { return edits_; }
  void forget_edits() { edits_ = 0; }
  /// Runs `update` while the parameters of this rank's pieces, which must be whole, can be used.
  void with_own_parameters(c10::function_ref<void()> update);

  [[nodiscard]] const void* identity(std::size_t unit) const override {
    return units_[unit].identity;
  }
  [[nodiscard]] bool has_parameters(std::size_t /*unit*/) const override { return true; }
  Precision precision_of_call(std::size_t /*unit*/) override { return Precision::Stored; }
  Visit enter(std::size_t unit, Purpose purpose) override;
  /// The trainer's next call compares them.
  void agree_on_edits(Visit& /*visit*/) override {}
  void leave(const Visit& visit, std::span<const at::Tensor> outputs,
             WeightChanges changes) override;
  /// The trainer sees the exception itself.
  void abort_forward() override {}

 private:
  struct Anchor;
  struct Unit {
    const void* identity = nullptr;
    std::string name;
    /// Indices in the store.
    std::vector<std::size_t> params;
    int users = 0;
    /// While it has users. They have the parameters' strides.
    std::vector<at::Tensor> weights;
    std::optional<c10::Stream> stream;
    /// Outside a step, their checksum after the last edit.
    std::uint64_t checksum = 0;
  };

  void unshard(std::size_t unit);
  void unshard_for_backward(const Visit& visit) override { unshard(visit.unit); }
  void reshard(std::size_t unit) override;
  /// Gives a parameter the values of the contiguous `whole`, and returns the tensor that it is on.
  at::Tensor install(const ManagedParam& param, const at::Tensor& whole) const;
  void keep_edits(Unit& unit);
  void look_for_edits(const Unit& unit);

  ShardStore* store_;
  Fetch fetch_;
  const Rethrow rethrow_;
  std::vector<Unit> units_;
  std::optional<std::size_t> root_;
  /// By parameter.
  std::vector<std::shared_ptr<Anchor>> anchors_;
  bool is_in_step_ = false;
  bool holds_root_ = false;
  bool is_writable_ = false;
  std::uint64_t edits_ = 0;
  std::optional<std::string> edited_in_step_;
};

/// The message for a parameter that `loss_of` has changed.
std::string describe_edit_in_step(const std::string& name);

}  // namespace isograd::elastic

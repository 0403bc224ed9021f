#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "comm/agreement.h"
#include "pipeline/schedule.h"
#include "pipeline/stage_description.h"
#include "pipeline/stage_p2p.h"
#include "pipeline/stage_reducers.h"
#include "pipeline/topology.h"

namespace isograd {

class StageShards;
class TensorGroup;

using Tensors = std::vector<at::Tensor>;

/// Whether each micro-batch gets only its own rows of the tensor at `index`.
inline bool is_split(const Pipeline::Batch& batch, std::size_t index) {
  return batch[index].defined() && batch[index].dim() > 0 && !batch.whole.contains(index);
}

/// What a pipeline computes in one call, for one replica.
struct Workload {
  Pipeline::Batch inputs;
  Pipeline::Batch targets;
  /// Runs one of this rank's virtual stages. Virtual stage 0 gets a micro-batch of `inputs`.
  std::function<Tensors(int virtual_stage, const Tensors&)> compute;
  /// Null for a call that wants the model's outputs.
  std::function<Loss(const Tensors& outputs, const Tensors& targets)> loss;
};

struct ScheduleSettings {
  std::int64_t rows = 0;
  /// This replica's. In a sharded pipeline the schedule may have more, for another replica.
  int microbatches = 0;
  /// What the gradient of a summed loss is multiplied by. Empty if the call has no backward.
  std::optional<double> weight;
  LossReduction reduction = LossReduction::Mean;
  bool recompute = false;
  c10::Device device = c10::kCPU;
  /// Either may be null.
  StageShards* shards = nullptr;
  TensorGroup* tensor_group = nullptr;
};

struct ScheduleResult {
  /// Only the last stage computes these three. The loss is summed over `count` items.
  double loss = 0;
  double count = 0;
  std::vector<Tensors> outputs;
  /// Set if this rank has thrown.
  std::optional<LocalFailure> failure;
};

/// Runs one rank's actions for one call. After an exception, here or on a neighbouring stage, it
/// computes nothing more. It still sends and receives each message, so that all stages reach the
/// end.
class ScheduleRunner {
 public:
  ScheduleRunner(const PipelineTopology& topology, StageP2P& p2p,
                 const std::vector<StageTensor>& tensors, StageReducers& reducers,
                 const Workload& workload, const ScheduleSettings& settings)
      : topology_(topology),
        p2p_(p2p),
        tensors_(tensors),
        reducers_(reducers),
        workload_(workload),
        settings_(settings) {}

  /// Without `receives`, each starts when its message is needed.
  ScheduleResult perform(const std::vector<Action>& actions,
                         std::span<const PlannedReceive> receives) &&;

 private:
  /// What a forward leaves for its backward.
  struct SavedForward {
    /// They are leaves if they came from the previous virtual stage.
    Tensors inputs;
    /// The last virtual stage keeps only the loss. Empty if backward will recompute them.
    Tensors outputs;
    double loss_weight = 0;
    /// The random generators' states before the forward.
    Tensors random;
  };

  void forward(const Action& action, bool backward_is_next);
  void backward(const Action& action);
  void start_next_receive();
  void start_due_receives();
  /// The action's message. It is empty if this rank has stopped.
  Tensors receive(const Action& action);
  /// Tells `receiver`, a virtual stage, to stop if this rank has.
  void send(const Action& action, const Tensors& tensors, int receiver);
  /// Runs the virtual stage, and after the last one the loss function. Then returns the factor that
  /// turns the loss into a sum over its items, and the number of items. With `keep_inputs`, an
  /// in-place operator cannot change `saved.inputs`.
  std::pair<double, double> compute(const Action& action, SavedForward& saved, bool keep_inputs);
  void differentiate(const Action& action, SavedForward& saved, const Tensors& gradients);
  [[nodiscard]] Tensors microbatch_of(const Pipeline::Batch& batch, int microbatch) const;
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> rows_of(int microbatch) const;
  /// Runs `body` unless this rank has stopped, and stops if it throws. `action` may be null.
  template <typename Body>
  void attempt(const Action* action, Body body);
  /// Returns whether the cause is another rank of the tensor-parallel group, which reports it.
  bool stop();
  void serve_replicas(const Action* action);
  [[nodiscard]] bool is_last(int virtual_stage) const {
    return virtual_stage == topology_.virtual_stages() - 1;
  }

  const PipelineTopology& topology_;
  StageP2P& p2p_;
  const std::vector<StageTensor>& tensors_;
  StageReducers& reducers_;
  const Workload& workload_;
  const ScheduleSettings settings_;
  /// The running action, and the receives that have not been started.
  std::size_t action_index_ = 0;
  /// The last backward that this rank computes.
  std::size_t last_backward_ = 0;
  std::span<const PlannedReceive> receives_;
  /// By virtual stage and micro-batch.
  std::map<std::pair<int, int>, SavedForward> saved_;
  /// Each micro-batch's loss, with the factor from `compute`. They are read only at the end, so
  /// that the host waits for the device once.
  std::vector<std::pair<at::Tensor, double>> losses_;
  bool stopped_ = false;
  ScheduleResult result_;
};

}  // namespace isograd

#include "pipeline/executor.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <c10/core/GradMode.h>
#include <isograd/error.h>

#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "base/text.h"
#include "comm/agreement.h"
#include "device/streams.h"
#include "device/tensors.h"
#include "gradients/gradient_accessor.h"
#include "job/job.h"
#include "pipeline/gradient_stash.h"
#include "pipeline/tied_weights.h"
#include "sharding/clipping.h"
#include "tensor_parallel/tensor_group.h"
#include "trace/meter.h"

namespace isograd {
namespace {

constexpr int kMicrobatchesPerStage = 4;

int microbatches_of(const PipelineOptions& options, const PipelineTopology& topology) {
  return options.microbatches.value_or(kMicrobatchesPerStage * topology.stages);
}

/// Collective. Checks that all ranks have the same options, and returns `topology` with a duplicate
/// of its communicator.
PipelineTopology agreed(PipelineTopology topology, const std::vector<int>& assigned,
                        const PipelineOptions& options) {
  topology.world = topology.world->duplicate();
  static constexpr std::array kSchedules{"1f1b", "gpipe", "interleaved"};
  std::vector<int> balance(topology.virtual_stages());
  for (const int virtual_stage : assigned) {
    ++balance[virtual_stage];
  }
  const std::vector lines{
      text("stages=", topology.stages),
      text("chunks=", topology.chunks),
      text("microbatches=", microbatches_of(options, topology)),
      text("schedule=", kSchedules.at(static_cast<std::size_t>(options.schedule))),
      text("shared=", options.shared == Shared::Replicate ? "replicate" : "transmit"),
      text("reduction=", options.reduction == LossReduction::Mean ? "mean" : "sum"),
      text("balance=", at::ArrayRef(balance))};
  topology.world->run("the construction of the pipeline", [&](const CallScope& scope) {
    require_equal(scope, lines, "Give it the same options on every rank.", "The pipeline");
  });
  return topology;
}

c10::Device device_of(const std::vector<StageTensor>& tensors, const PipelineOptions& options) {
  c10::Device device = options.device.value_or(c10::kCPU);
  for (const StageTensor& used : tensors) {
    device = used.tensor.is_cpu() ? device : used.tensor.device();
  }
  if (is_lazy(device) || device.is_meta()) {
    throw UsageError(text("A pipeline cannot run on ", device, "."));
  }
  return device;
}

/// Collective. Sums the loss and its count over all ranks. Throws a `StepAbortedError` on all of
/// them if any stage has thrown.
void agree_on_result(const StageDescription& stage, ScheduleResult& result) {
  struct LossSum {
    double loss;
    double count;
  };
  Agreement<LossSum> agreement;
  stage.everyone->run("the end of a pipeline's call", [&](const CallScope& scope) {
    agreement = agree_on_failure(scope, result.failure, LossSum{result.loss, result.count});
  });
  if (agreement.failure) {
    throw StepAbortedError(agreement.failure->first.message +
                           "\nThe gradients are as before the call, on every rank.");
  }
  result.loss = 0;
  result.count = 0;
  // The other tensor ranks have the same losses.
  for (const auto& [loss, count] : std::span(agreement.values).first(stage.world->info().size())) {
    result.loss += loss;
    result.count += count;
  }
}

double mean_loss(const ScheduleResult& result) {
  return result.count > 0 ? result.loss / result.count : 0;
}

}  // namespace

Executor::Executor(const PipelineTopology& topology, std::vector<StageTensor> tensors,
                   const std::vector<int>& assigned, const PipelineOptions& options)
    : topology_(agreed(topology, assigned, options)),
      options_(options),
      device_(device_of(tensors, options)),
      parameters_(std::move(tensors), topology_, options.shared),
      tensor_ranks_(description().everyone == topology_.world
                        ? nullptr
                        : description().everyone->split(topology_.world->info().rank, 0)),
      reducers_(parameters_, topology_.stages, options),
      p2p_(topology_.world, device_, topology_.stages) {}

void Executor::shard(const std::shared_ptr<ShardedOptimizerImpl>& optimizer,
                     std::vector<UnitSpec> units, std::int64_t keep_bytes) {
  std::erase_if(units, [](const UnitSpec& unit) { return unit.paths.empty(); });
  std::vector<std::int64_t> settings;
  description().replicas->run("the sharding of the pipeline", [&](const CallScope& scope) {
    settings = all_gather_value(scope, keep_bytes);
  });
  all_or_none(*description().everyone, "shard its stage", [&] {
    if (std::ranges::count(settings, keep_bytes) != std::ssize(settings)) {
      throw UsageError("All replicas of a stage must keep the same size of weights gathered.");
    }
    if (shards_ || keep_bytes < 0) {
      throw UsageError(shards_ ? "This pipeline is sharded already."
                               : "The size of the weights to keep cannot be negative.");
    }
    StageShards::check(parameters_, optimizer, units);
  });
  shards_.emplace(parameters_, optimizer, units, keep_bytes, options_);
  reducers_.drop_untied_parameters();
}

std::shared_ptr<TensorGroup> Executor::tensor_group() const {
  if (!tensor_ranks_) {
    return nullptr;
  }
  const std::shared_ptr<Communicator> own = tensor_ranks_of(tensors_in(parameters_.all()));
  return TensorGroup::find(own ? *own : *tensor_ranks_);
}

RowCounts Executor::begin_call(PipelineCall call, const Workload& workload, double loss_scale) {
  std::uint64_t& calls = calls_.at(static_cast<std::size_t>(call));
  // Reading a batch waits for its device, so only calls 1, 2, 4, 8 and so on compare the values.
  const bool compares_batches =
      (topology_.stages > 1 || tensor_ranks_) && workload.loss && std::has_single_bit(calls + 1);
  const RowCounts counts = agree_on_call(*description().everyone, topology_, call, workload,
                                         loss_scale, compares_batches);
  ++calls;
  return counts;
}

void Executor::prepare_tied_weights() {
  if (options_.shared == Shared::Transmit) {
    transmit_tied_weights(parameters_);
  } else if (const std::string difference = compare_tied_weights(parameters_, ++tied_comparisons_);
             !difference.empty()) {
    topology_.world->job().fail(Fault::Mismatch, difference);
  }
}

ScheduleResult Executor::run(PipelineCall call, const Workload& workload, const RowCounts& counts,
                             double loss_scale) {
  const auto microbatches_for = [&](std::int64_t rows) {
    return static_cast<int>(std::min<std::int64_t>(microbatches_of(options_, topology_), rows));
  };
  // Replicas that share their weights follow one schedule.
  const ScheduleShape shape{topology_.stages, topology_.chunks,
                            microbatches_for(shards_ ? counts.most_rows : counts.rows)};
  const std::shared_ptr<TensorGroup> layers_group = tensor_group();
  ScheduleSettings settings{.rows = counts.rows,
                            .microbatches = microbatches_for(counts.rows),
                            .reduction = options_.reduction,
                            .recompute = options_.recompute,
                            .device = device_,
                            .shards = shards_ ? &*shards_ : nullptr,
                            .tensor_group = layers_group.get()};
  auto* schedule = forward_only;
  if (call == PipelineCall::ForwardBackward) {
    // The mean is over the items that the loss counts, whose total is known only after the
    // schedule. So backward divides by the rows, and `forward_backward` corrects the gradients
    // afterwards.
    settings.weight = loss_scale / static_cast<double>(std::max<std::int64_t>(counts.all_rows, 1));
    schedule = options_.schedule == Schedule::GPipe ? gpipe : one_forward_one_backward;
  }
  trace::begin_step();
  prepare_tied_weights();
  if (tensor_ranks_) {
    share_random_state(*tensor_ranks_, device_);
  }
  std::vector<PlannedReceive> receives;
  if (p2p_.sends_block()) {
    receives = plan_receives(schedule, shape, topology_.stage);
    std::erase_if(receives, [&](const PlannedReceive& each) {
      return each.action.microbatch >= settings.microbatches;
    });
  }
  ScheduleResult result =
      ScheduleRunner(topology_, p2p_, parameters_.all(), reducers_, workload, settings)
          .perform(schedule(shape, topology_.stage), receives);
  if (call == PipelineCall::ForwardBackward) {
    if (shards_) {
      shards_->commit();
    }
    reducers_.commit();
  }
  try {
    agree_on_result(description(), result);
  } catch (const StepAbortedError&) {
    if (tensor_ranks_) {
      std::vector<StageTensor> buffers = parameters_.all();
      std::erase_if(buffers, [](const StageTensor& used) { return !used.is_buffer; });
      share_buffers(*tensor_ranks_, tensors_in(buffers));
    }
    throw;
  }
  if (call == PipelineCall::ForwardBackward) {
    trace::end_step();
  }
  return result;
}

double Executor::forward_backward(const Workload& workload, double loss_scale) {
  const RowCounts counts = begin_call(PipelineCall::ForwardBackward, workload, loss_scale);
  GradientStash stash(parameters_.all());
  reducers_.begin_step();
  const ScheduleResult result = run(PipelineCall::ForwardBackward, workload, counts, loss_scale);
  stash.merge(result.count > 0 ? static_cast<double>(counts.all_rows) / result.count : 1);
  if (topology_.stages > 1 || shards_ || tensor_ranks_) {
    spread_overflow();
  }
  return mean_loss(result);
}

double Executor::evaluate(const Workload& workload) {
  const ScheduleResult result =
      run(PipelineCall::Evaluate, workload, begin_call(PipelineCall::Evaluate, workload, 1), 1);
  return mean_loss(result);
}

Tensors Executor::forward(const Workload& workload) {
  const ScheduleResult result =
      run(PipelineCall::Forward, workload, begin_call(PipelineCall::Forward, workload, 1), 1);
  Tensors joined = result.outputs.empty() ? Tensors() : result.outputs.front();
  for (std::size_t index = 0; index < joined.size(); ++index) {
    if (joined[index].defined()) {
      const Tensors per_microbatch =
          c10::fmap(result.outputs, [&](const Tensors& each) { return each.at(index); });
      joined[index] = joined[index].dim() > 0 ? at::cat(per_microbatch) : at::stack(per_microbatch);
    }
  }
  return joined;
}

void Executor::spread_overflow() {
  const c10::NoGradGuard no_grad;
  Tensors values;
  Tensors sums;
  for (const StageTensor& used : parameters_.all()) {
    if (const at::Tensor gradient = GradientAccessor(used.tensor).values(); gradient.defined()) {
      values.push_back(gradient.is_sparse() ? gradient._values() : gradient);
      const at::Tensor sum = values.back().sum(widened(gradient.scalar_type()));
      sums.push_back(sum.is_complex() ? sum.abs().to(device_) : sum.to(device_));
    }
  }
  const bool finite = sums.empty() || std::isfinite(at::stack(sums).sum().item<double>());
  overflowed_ = agree_on_overflow(*description().everyone, !finite);
  if (overflowed_) {
    for (const at::Tensor& tensor : values) {
      tensor.fill_(std::numeric_limits<double>::quiet_NaN());
    }
  }
}

at::Tensor Executor::clip_grad_norm(double max_norm, double norm_type) {
  Tensors parameters;
  for (const StageTensor& used : parameters_.all()) {
    if (!used.is_buffer) {
      parameters.push_back(used.tensor);
    }
  }
  // On the CPU, since stages may differ in their devices and dtypes.
  at::Tensor norm =
      gradient_norm(*topology_.world, parameters,
                    {.order = norm_type, .on_cpu = true, .tensor_ranks = tensor_ranks_.get()});
  clip_gradients(tensors_in(parameters_.all()), norm, max_norm);
  return norm;
}

}  // namespace isograd

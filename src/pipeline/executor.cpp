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
#include "gradients/replicas.h"
#include "job/job.h"
#include "pipeline/gradient_stash.h"
#include "pipeline/tied_weights.h"
#include "sharding/clipping.h"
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

/// The length along dimension 0 that the batch's tensors share, and a message that is empty unless
/// they have no such length.
std::pair<std::int64_t, std::string> count_rows(const Workload& workload) {
  std::optional<std::int64_t> rows;
  for (const Pipeline::Batch* batch : {&workload.inputs, &workload.targets}) {
    for (std::size_t index = 0; index < batch->size(); ++index) {
      if (!is_split(*batch, index)) {
        continue;
      }
      const std::int64_t own = (*batch)[index].size(0);
      if (rows.value_or(own) != own) {
        return {0,
                text("The batch is split along dimension 0, but has tensors of ", *rows, " and ",
                     own, " rows. Wrap a tensor in Whole to give all of it to each micro-batch.")};
      }
      rows = own;
    }
  }
  return {
      rows.value_or(0),
      rows ? "" : "The batch has no tensor to split. Every rank of a replica passes its batch."};
}

/// A hash of the values of the batch's dense tensors. Zero if it could not be computed, which is no
/// reason to fail the call.
std::uint64_t batch_checksum(const Workload& workload) {
  std::uint64_t sum = 0;
  try {
    for (const Pipeline::Batch* batch : {&workload.inputs, &workload.targets}) {
      for (const at::Tensor& tensor : *batch) {
        if (tensor.defined() && tensor.has_storage()) {
          check_readable("The comparison of batches", tensor);
          sum += checksum(alias_of(tensor));
        }
      }
    }
  } catch (const std::exception&) {
    return 0;
  }
  return sum;
}

/// What the ranks compare before a call, so that a mistake is an error and not a deadlock.
struct CallArguments {
  PipelineCall call;
  std::int64_t rows;
  double loss_scale;
  /// Zero if this call does not compare the batches.
  std::uint64_t checksum;
};

/// Throws a `UsageError` if the ranks' arguments, `all`, do not belong to one call.
void check_same_call(const std::vector<CallArguments>& all, const PipelineTopology& topology) {
  static constexpr std::array kCalls{"forward_backward", "evaluate", "forward"};
  const GroupInfo& info = topology.world->info();
  for (int rank = 0; rank < info.size(); ++rank) {
    const auto compare = [&](int other, auto field, const auto& describe, const char* remedy) {
      if (all[rank].*field != all[other].*field) {
        throw UsageError(text("Rank ", info.members[other], " ", describe(all[other].*field),
                              ", but rank ", info.members[rank], " ", describe(all[rank].*field),
                              ". ", remedy));
      }
    };
    compare(
        0, &CallArguments::call,
        [](PipelineCall call) { return text("calls ", kCalls.at(static_cast<std::size_t>(call))); },
        "All ranks of a pipeline make the same calls.");
    compare(
        rank % topology.replicas, &CallArguments::rows,
        [](std::int64_t rows) { return text("passes ", rows, " rows"); },
        "Every rank of a replica passes that replica's batch.");
    compare(
        0, &CallArguments::loss_scale,
        [](double scale) { return text("has the loss scale ", scale); },
        "Update the scaler on all.");
  }
}

/// Only a warning, because a stage may have been given a stand-in for what it does not read.
void warn_if_batches_differ(const std::vector<CallArguments>& all,
                            const PipelineTopology& topology) {
  const GroupInfo& info = topology.world->info();
  for (int rank = topology.replicas; rank < info.size(); ++rank) {
    const int first = rank % topology.replicas;
    if (all[rank].checksum != all[first].checksum && all[rank].checksum != 0 &&
        all[first].checksum != 0) {
      warn(text("Rank ", info.members[first], " and rank ", info.members[rank],
                " run stages of one pipeline replica, but got different batches, so one batch's "
                "inputs may meet another's targets. Choose and shuffle the data by the pipeline's "
                "replica, not by the rank."));
      return;
    }
  }
}

/// Collective. Sums the loss and its count over all ranks. Throws a `StepAbortedError` on all of
/// them if any stage has thrown.
void agree_on_result(Communicator& comm, ScheduleResult& result) {
  struct LossSum {
    double loss;
    double count;
  };
  Agreement<LossSum> agreement;
  comm.run("the end of a pipeline's call", [&](const CallScope& scope) {
    agreement = agree_on_failure(scope, result.failure, LossSum{result.loss, result.count});
  });
  if (agreement.failure) {
    throw StepAbortedError(agreement.failure->first.message +
                           "\nThe gradients are as before the call, on every rank.");
  }
  result.loss = 0;
  result.count = 0;
  for (const auto& [loss, count] : agreement.values) {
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
      reducers_(parameters_, topology_.stages, options),
      p2p_(topology_.world, device_, topology_.stages) {}

Executor::RowCounts Executor::begin_call(PipelineCall call, const Workload& workload,
                                         double loss_scale) {
  auto [rows, problem] = count_rows(workload);
  if (!(loss_scale > 0) || std::isinf(loss_scale)) {
    problem = text("The loss scale is ", loss_scale, ", but must be positive and finite.");
  }
  // Reading a batch waits for its device, so only calls 1, 2, 4, 8 and so on compare the values.
  std::uint64_t& calls = calls_.at(static_cast<std::size_t>(call));
  const bool compares = topology_.stages > 1 && workload.loss && std::has_single_bit(calls + 1);
  const CallArguments arguments{call, rows, loss_scale, compares ? batch_checksum(workload) : 0};
  const auto failure = problem.empty() ? std::nullopt : std::optional(LocalFailure{problem});
  Agreement<CallArguments> agreement;
  topology_.world->run("the start of a pipeline's call", [&](const CallScope& scope) {
    agreement = agree_on_failure(scope, failure, arguments);
  });
  if (agreement.failure) {
    throw UsageError(
        text("Rank ", agreement.failure->ranks.front(), ": ", agreement.failure->first.message));
  }
  check_same_call(agreement.values, topology_);
  warn_if_batches_differ(agreement.values, topology_);
  ++calls;
  RowCounts counts{.rows = rows};
  // The first stage has one rank of each replica.
  for (int replica = 0; replica < topology_.replicas; ++replica) {
    counts.all_rows += agreement.values[replica].rows;
  }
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
  const ScheduleShape shape{
      topology_.stages, topology_.chunks,
      static_cast<int>(std::min<std::int64_t>(microbatches_of(options_, topology_), counts.rows))};
  ScheduleSettings settings{.rows = counts.rows,
                            .microbatches = shape.microbatches,
                            .reduction = options_.reduction,
                            .recompute = options_.recompute,
                            .device = device_};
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
  ScheduleResult result =
      ScheduleRunner(topology_, p2p_, parameters_.all(), reducers_, workload, settings)
          .perform(schedule(shape, topology_.stage),
                   p2p_.sends_block() ? plan_receives(schedule, shape, topology_.stage)
                                      : std::vector<PlannedReceive>());
  if (call == PipelineCall::ForwardBackward) {
    reducers_.commit();
  }
  agree_on_result(*topology_.world, result);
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
  if (topology_.stages > 1) {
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
  overflowed_ = agree_on_overflow(*topology_.world, !finite);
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
      gradient_norm(*topology_.world, parameters, {.order = norm_type, .on_cpu = true});
  clip_gradients(c10::fmap(parameters_.all(), [](const StageTensor& used) { return used.tensor; }),
                 norm, max_norm);
  return norm;
}

}  // namespace isograd

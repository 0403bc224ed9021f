#include "pipeline/call_arguments.h"

#include <isograd/error.h>

#include <array>
#include <cmath>

#include "base/text.h"
#include "comm/agreement.h"
#include "comm/communicator.h"
#include "device/tensors.h"
#include "gradients/replicas.h"

namespace isograd {
namespace {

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

/// Throws a `UsageError` if the arguments, `all`, of the ranks of `info` do not belong to one call.
void check_same_call(const std::vector<CallArguments>& all, const PipelineTopology& topology,
                     const GroupInfo& info) {
  static constexpr std::array kCalls{"forward_backward", "evaluate", "forward"};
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
    compare(
        rank % topology.world->info().size(), &CallArguments::checksum,
        [](std::uint64_t sum) { return text("has a batch with the checksum ", std::hex, sum); },
        "All ranks of a tensor-parallel group pass the same batch.");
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

}  // namespace

RowCounts agree_on_call(Communicator& everyone, const PipelineTopology& topology, PipelineCall call,
                        const Workload& workload, double loss_scale, bool compares_batches) {
  auto [rows, problem] = count_rows(workload);
  if (!(loss_scale > 0) || std::isinf(loss_scale)) {
    problem = text("The loss scale is ", loss_scale, ", but must be positive and finite.");
  }
  const CallArguments arguments{call, rows, loss_scale,
                                compares_batches ? batch_checksum(workload) : 0};
  const auto failure = problem.empty() ? std::nullopt : std::optional(LocalFailure{problem});
  Agreement<CallArguments> agreement;
  everyone.run("the start of a pipeline's call", [&](const CallScope& scope) {
    agreement = agree_on_failure(scope, failure, arguments);
  });
  if (agreement.failure) {
    throw UsageError(
        text("Rank ", agreement.failure->ranks.front(), ": ", agreement.failure->first.message));
  }
  check_same_call(agreement.values, topology, everyone.info());
  warn_if_batches_differ(agreement.values, topology);
  RowCounts counts{.rows = rows};
  // The first stage has one rank of each replica.
  for (int replica = 0; replica < topology.replicas; ++replica) {
    counts.all_rows += agreement.values[replica].rows;
    counts.most_rows = std::max(counts.most_rows, agreement.values[replica].rows);
  }
  return counts;
}

}  // namespace isograd

#include <ATen/ops/full.h>
#include <isograd/long_runs.h>

#include <algorithm>

#include "base/stop_request.h"
#include "comm/agreement.h"
#include "gradients/step.h"
#include "trace/meter.h"

namespace isograd {

bool should_stop(const Group& group) {
  const bool has_request = has_stop_request();
  // The ranks that have joined would miss this call, and the save that follows it.
  if (Step::automatic()->lacks_ranks()) {
    return false;
  }
  const at::Tensor any = at::full({}, has_request ? 1 : 0, at::kChar);
  Internals::comm(group)->run(Operation::all_reduce(any, ReduceOp::Max), "should_stop");
  return *any.const_data_ptr<std::int8_t>() != 0;
}

StepMetrics step_metrics(const Group& group) {
  if (Step::automatic()->lacks_ranks()) {
    return {};
  }
  std::vector<trace::StepTotals> ranks;
  Internals::comm(group)->run("step_metrics", [&](const CallScope& scope) {
    ranks = all_gather_value(scope, trace::take_new_steps());
  });
  trace::StepTotals sum;
  for (const trace::StepTotals& rank : ranks) {
    sum.steps += rank.steps;
    sum.seconds += rank.seconds;
    sum.waited += rank.waited;
    sum.bytes_sent += rank.bytes_sent;
  }
  if (sum.steps == 0) {
    return {};
  }
  const auto steps = static_cast<double>(sum.steps);
  const auto slowest = std::ranges::min_element(ranks, {}, &trace::StepTotals::waiting_share);
  return {.steps = std::ranges::max(ranks, {}, &trace::StepTotals::steps).steps,
          .step_seconds = sum.seconds / steps,
          .waiting_share = sum.waiting_share(),
          .slowest_rank = static_cast<int>(slowest - ranks.begin()),
          .bytes_sent = static_cast<double>(sum.bytes_sent) / steps};
}

}  // namespace isograd

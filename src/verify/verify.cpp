#include "verify/verify.h"

#include <c10/util/ScopeExit.h>
#include <isograd/error.h>

#include <algorithm>
#include <iostream>
#include <utility>

#include "base/text.h"
#include "comm/agreement.h"
#include "device/random.h"
#include "verify/comparison.h"
#include "verify/report.h"

namespace isograd::verification {
namespace {

using Cause = Difference::Cause;
using Of = Difference::Of;

bool could_be_noise(const Difference& difference) {
  return difference.cause == Cause::Unknown || difference.cause == Cause::NoGradient ||
         difference.cause == Cause::ExtraGradient;
}

void check_settings(const detail::VerifySettings& settings, int ranks) {
  const int replicas = settings.replicas.value_or(ranks);
  if (replicas < 1 || ranks % replicas != 0) {
    throw UsageError(
        text("verify got ", replicas, " replicas, but they must divide the ", ranks, " ranks."));
  }
  if (replicas != ranks && !settings.has_own_step) {
    throw UsageError("verify needs a step if a replica is several ranks.");
  }
  if (const double tolerance = settings.tolerance.value_or(0);
      !(tolerance >= 0) || tolerance >= 1) {
    throw UsageError(
        text("verify got a tolerance of ", tolerance, ", but it must be at least 0 and below 1."));
  }
  if (settings.microbatches < 1) {
    throw UsageError(
        text("verify got ", settings.microbatches, " micro-batches, but needs at least 1."));
  }
  if (const double max_norm = settings.max_norm.value_or(1); !(max_norm > 0)) {
    throw UsageError(text("verify got a max_norm of ", max_norm, ", but it must be positive."));
  }
}

}  // namespace

Verification verify(const VerifyArguments& arguments, Communicator& comm) {
  const detail::VerifySettings& settings = arguments.settings;
  all_or_none(comm, "verify", [&] { check_settings(settings, comm.info().size()); });
  const int replicas = settings.replicas.value_or(comm.info().size());
  comm.run(kPurpose, [&](const CallScope& scope) {
    require_equal(scope,
                  {text(replicas, " replicas"), settings.has_own_step ? "a step" : "no step",
                   text(settings.microbatches, " micro-batches"),
                   settings.max_norm ? text("a max_norm of ", *settings.max_norm) : "no max_norm"},
                  "Pass the same on every rank.", "The call of verify");
  });
  const auto restore_random = c10::make_scope_exit(
      [state = random_state(c10::kCPU)] { set_random_state(c10::kCPU, state); });

  Verification result;
  bool may_be_noise = true;
  // Micro-batches, stages and compilers draw other random numbers than one plain pass does.
  for (const Dropout dropout : {Dropout::On, Dropout::ZeroRates, Dropout::Evaluation}) {
    if (!may_be_noise) {
      break;
    }
    StepComparison comparison(arguments, comm, replicas, dropout);
    std::vector<Difference> earlier = std::exchange(result.differences, comparison.run());
    result.without_dropout = dropout != Dropout::On;
    may_be_noise =
        comparison.is_random() && std::ranges::any_of(result.differences, could_be_noise);
    // Evaluation mode skips the parameters that only training uses, so their earlier differences
    // stay.
    std::erase_if(earlier, [&](const Difference& each) {
      return each.of != Of::Gradient || could_be_noise(each) || comparison.uses(each.name);
    });
    result.differences.insert(result.differences.end(), earlier.begin(), earlier.end());
  }
  std::ranges::stable_sort(result.differences, {}, &Difference::of);
  result.summary = summary_of(result, replicas);
  if (may_be_noise) {
    result.summary +=
        "\n  The loss draws random numbers even in evaluation mode, and the step may draw others. "
        "Make them a part of the batch.";
  }
  if (!result.ok() && comm.info().rank == 0) {
    std::cerr << "isograd: " + result.summary + "\n";
  }
  return result;
}

void refuse_lone_optimizer() {
  throw UsageError(
      "verify's step returned an optimizer. Also pass `optimizer`, to make one process's.");
}

void refuse_synchronised_norm() {
  throw UsageError(
      "verify's step ran a SyncBatchNorm in training mode, which no replica's loss can repeat "
      "alone. Convert the model in the factory, and do not call train in the step.");
}

}  // namespace isograd::verification

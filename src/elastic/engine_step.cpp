#include <ATen/ops/_foreach_div.h>
#include <ATen/ops/_foreach_mul.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <isograd/error.h>

#include <algorithm>
#include <cmath>

#include "base/hash.h"
#include "base/stop_request.h"
#include "base/text.h"
#include "comm/agreement.h"
#include "compat/autocast.h"
#include "device/errors.h"
#include "device/random.h"
#include "elastic/engine.h"
#include "elastic/norm.h"
#include "elastic/redistribution.h"
#include "elastic/update.h"
#include "elastic/values.h"
#include "job/job.h"
#include "sharding/fields.h"
#include "trace/meter.h"

namespace isograd::elastic {

struct Engine::MicroBatchLoss {
  static constexpr std::int64_t kUncounted = -1;

  double value = 0;
  std::int64_t count = kUncounted;
};

/// What this rank's micro-batches of a step have given.
struct Engine::Passes {
  /// In the order in which they ran.
  std::vector<Loss> losses;
  /// As the step found them, and as micro-batch 0 has left them.
  std::vector<at::Tensor> old_buffers;
  std::vector<at::Tensor> new_buffers;
  std::vector<std::int64_t> versions;
  std::exception_ptr error;
  std::optional<LocalFailure> failure;
};

namespace {

constexpr const char* kStep = "the ElasticTrainer's step";

/// The CPU's generator uses 32 bits of a seed. Those differ for any 2^32 micro-batches in a row,
/// since the multiplier is odd.
std::uint64_t seed_of(std::uint64_t seed, std::uint64_t microbatch) {
  return hash_of_bytes(&seed, sizeof seed) + (microbatch * 0x9e3779b97f4a7c15);
}

std::uint64_t hash_of(const std::vector<Fields>& settings) {
  std::string all;
  for (const Fields& group : settings) {
    for (const auto& [name, value] : group) {
      all += name + describe(value);
    }
  }
  return hash_of_bytes(all.data(), all.size());
}

std::vector<std::int64_t> versions_of(const std::vector<at::Tensor>& tensors) {
  return c10::fmap(tensors, [](const at::Tensor& each) { return each._version(); });
}

/// This rank's ranges of the step's gradient.
std::vector<at::Tensor> owned_gradients(ShardStore& store, const std::vector<bool>& used) {
  std::vector<at::Tensor> ranges;
  for (std::size_t index = 0; index < used.size(); ++index) {
    ManagedParam& param = store.params()[index];
    if (const Range own = param.spec.range(store.rank()); used[index] && own.size > 0) {
      const Piece& piece = param.piece_with(own);
      ranges.push_back(part_of(piece.gradient, piece.range, own));
    }
  }
  return ranges;
}

}  // namespace

double Engine::step(const LossOf& loss_of, std::optional<double> max_norm) {
  check_usable();
  if (max_norm && !(*max_norm >= 0)) {
    throw UsageError(text("step needs a max_norm of 0 or more, but got ", *max_norm, "."));
  }
  if (c10::InferenceMode::is_enabled()) {
    throw UsageError("step needs gradients, so it cannot run in inference mode.");
  }
  // The others had run the lines before this call when they sent their state. Now a joiner has too.
  if (const std::optional<c10::IValue> inherited = std::exchange(inherited_, std::nullopt)) {
    run_or_fail([&] { restore(*inherited); });
  }
  settings_ = store_.checked_settings(*program_.model);
  max_norm_ = max_norm;
  if (newcomer_ && !loss_ && *newcomer_ != weights_checksum()) {
    fail(std::make_exception_ptr(UsageError(
        "This process has joined a running job, and has changed the weights that it got. Set the "
        "first weights before making the ElasticTrainer.")));
  }
  const std::uint64_t fingerprint = c10::get_hash(hash_of(settings_), max_norm.value_or(-1),
                                                  updates_ == 0 ? weights_checksum() : 0);
  const auto forget = c10::make_scope_exit([&] {
    outcome_.reset();
    interrupt_ = nullptr;
  });
  note_step_start();
  trace::begin_step();
  run_call(Call::Step, fingerprint, [&] {
    if (loss_) {
      outcome_.reset();
      roll_back();
    }
    if (!outcome_) {
      prepare(loss_of);
      if (call_error_) {
        return;
      }
      comm_->run(Operation::barrier(), "the commit of a step");
      apply();
    }
    if (!store_.updates_all_weights()) {
      comm_->run(kStep, [&](const CallScope& scope) {
        spread_weights(scope, store_, outcome_->used);
        scope.perform(Operation::barrier());
      });
    }
  });
  trace::end_step();
  return outcome_->loss;
}

void Engine::run_microbatch(const LossOf& loss_of, std::int64_t index, bool ends_round,
                            Passes& passes) {
  if (!passes.losses.empty()) {
    buffers_.assign(passes.old_buffers);
  }
  const std::uint64_t seed = seed_of(options_.seed, (steps_ * options_.microbatches) + index);
  for (at::Generator& generator : generators_of(store_.device())) {
    generator.set_current_seed(seed);
  }
  const c10::AutoGradMode with_gradients(true);
  const auto [value, count] = loss_of(steps_, index, seed);
  if (!value.defined() || value.numel() != 1 || !value.is_floating_point() ||
      count.value_or(0) < 0) {
    throw UsageError("The loss must be a tensor of one float, and its count cannot be negative.");
  }
  // The mean of nothing is NaN.
  if (count != 0) {
    const at::Tensor scaled = count ? value * *count : value / options_.microbatches;
    const AutocastOffGuard as_outside_forward;
    const auto backward = [&] { program_.backward(scaled); };
    ends_round ? meetings_->run_last_pass(backward) : backward();
  }
  if (units_) {
    units_->end_pass();
  }
  const std::vector<std::int64_t> versions = versions_of(store_.parameters());
  if (const auto changed = std::ranges::mismatch(versions, passes.versions).in1;
      changed != versions.end()) {
    throw UsageError(describe_edit_in_step(store_.params()[changed - versions.begin()].name));
  }
  passes.losses.emplace_back(value.detach(), count);
  if (index == 0) {
    passes.new_buffers = buffers_.copy();
  }
}

Engine::Passes Engine::run_passes(const LossOf& loss_of) {
  Passes passes{.old_buffers = buffers_.copy(), .versions = versions_of(store_.parameters())};
  const auto restore = c10::make_scope_exit([&, random = random_state(store_.device())] {
    if (units_) {
      units_->end_step();
    }
    meetings_->end_step();
    set_random_state(store_.device(), random);
    try {
      buffers_.assign(passes.old_buffers);
    } catch (const UsageError&) {  // NOLINT(bugprone-empty-catch): the next step throws it too.
    }
  });
  meetings_->begin_step();
  if (units_) {
    units_->begin_step();
  }
  const bool has_rounds = meetings_->order() == Meetings::Order::OfMicroBatches;
  for (std::int64_t first = 0; first < options_.microbatches; first += size()) {
    const std::int64_t index = first + rank();
    try {
      if (index < options_.microbatches && !passes.error) {
        comm_->job().status().check();
        run_microbatch(loss_of, index, has_rounds || index + size() >= options_.microbatches,
                       passes);
      }
    } catch (const std::exception& error) {
      interrupt_ = program_.is_interrupt(error) ? std::current_exception() : interrupt_;
      comm_->job().status().check();
      passes.error = std::current_exception();
      passes.failure = {text("micro-batch ", index, " of step ", steps_, ": ", message_of(error))};
    }
    if ((has_rounds || first + size() >= options_.microbatches) &&
        (meetings_->end_round(passes.failure.has_value()) || meetings_->must_repeat())) {
      break;
    }
  }
  return passes;
}

void Engine::prepare(const LossOf& loss_of) {
  Passes passes;
  Agreement<bool> agreement;
  do {
    passes = run_passes(loss_of);
    comm_->run(kStep, [&](const CallScope& scope) {
      agreement = agree_on_failure(scope, passes.failure, watches_signals_ && has_stop_request());
    });
  } while (!agreement.failure && meetings_->must_repeat());
  if (const std::optional<AgreedFailure>& failure = agreement.failure) {
    call_error_ =
        passes.error
            ? passes.error
            : std::make_exception_ptr(StepAbortedError(
                  text("Rank ", failure->ranks.front(), " failed in ", failure->first.message)));
    return;
  }

  const c10::NoGradGuard no_grad;
  const AutocastOffGuard full_precision;
  std::vector<MicroBatchLoss> own((options_.microbatches + size() - 1) / size());
  for (std::size_t round = 0; round < passes.losses.size(); ++round) {
    const auto& [value, count] = passes.losses[round];
    own[round] = {value.item<double>(), count.value_or(MicroBatchLoss::kUncounted)};
  }
  Outcome outcome{.used = meetings_->used(),
                  .should_stop = std::ranges::count(agreement.values, true) > 0};
  comm_->run(kStep, [&](const CallScope& scope) {
    const std::vector<std::vector<MicroBatchLoss>> losses = all_gather_values(scope, own);
    const bool is_counted = losses[0][0].count != MicroBatchLoss::kUncounted;
    double total = 0;
    for (std::int64_t index = 0; index < options_.microbatches; ++index) {
      const auto& [value, count] = losses[index % size()][index / size()];
      if ((count != MicroBatchLoss::kUncounted) != is_counted) {
        call_error_ = std::make_exception_ptr(
            UsageError(text("loss_of has given a count for only one of the micro-batches 0 and ",
                            index, ". Give one for all of a step, or for none.")));
        return;
      }
      const double weight = is_counted ? static_cast<double>(count) : 1;
      outcome.loss += weight > 0 ? value * weight : 0;
      total += weight;
    }
    outcome.loss /= std::max(total, 1.0);

    const std::vector<at::Tensor> gradients = owned_gradients(store_, outcome.used);
    if (is_counted && !gradients.empty()) {
      at::_foreach_div_(gradients, total);
    }
    if (max_norm_ && !std::isinf(*max_norm_)) {
      const double factor = *max_norm_ / (ordered_norm(scope, gradients) + 1e-6);
      if (!(factor >= 1) && !gradients.empty()) {
        at::_foreach_mul_(gradients, factor);
      }
    }
    spread_gradients(scope, store_, outcome.used);
    if (!passes.old_buffers.empty()) {
      const c10::IValue buffers = broadcast_value(
          scope, c10::ivalue::Tuple::create(c10::fmap<c10::IValue>(passes.new_buffers)), 0,
          store_.device());
      outcome.buffers = c10::fmap(buffers.toTupleRef().elements(),
                                  [](const c10::IValue& each) { return each.toTensor(); });
    }
  });
  await_results(comm_->job(), store_.device());
  if (!call_error_) {
    outcome_ = std::move(outcome);
  }
}

void Engine::apply() {
  if (!outcome_ || outcome_->is_applied) {
    return;
  }
  try {
    update_pieces(store_, units_.get(), outcome_->used, settings_);
    buffers_.assign(outcome_->buffers);
  } catch (...) {
    // This rank's pieces are half updated, but the others have copies.
    fail(std::current_exception());
  }
  outcome_->is_applied = true;
  should_stop_ = outcome_->should_stop;
  ++steps_;
  ++updates_;
  for (std::size_t index = 0; ManagedParam& param : store_.params()) {
    param.last_update = outcome_->used[index++] ? steps_ : param.last_update;
  }
}

}  // namespace isograd::elastic

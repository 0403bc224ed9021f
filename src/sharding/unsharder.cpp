// The unsharder's visits to units. unsharder_exchange.cpp has its calls between the ranks.

#include "sharding/unsharder.h"

#include <c10/core/GradMode.h>
#include <c10/util/hash.h>
#include <isograd/error.h>

#include <algorithm>
#include <bit>

#include "base/text.h"
#include "comm/transients.h"
#include "compat/autocast.h"
#include "compat/autograd.h"
#include "compat/transforms.h"
#include "device/streams.h"
#include "trace/meter.h"
#include "trace/span.h"

namespace isograd {
namespace {

/// Reading a checksum waits for an accelerator, so there only calls 1, 2, 4 and so on up to this,
/// and then its multiples, look for edits.
constexpr std::uint64_t kCallsPerDeviceCheck = 64;

using Changes = ShardedParam::Changes;

/// Room for the three largest units: the model's own, the one that it calls, and a prefetched one.
std::size_t pool_bytes(const std::vector<Unsharder::UnitParameters>& units) {
  std::size_t model_bytes = 0;
  for (const Unsharder::UnitParameters& unit : units) {
    for (const at::Tensor& parameter : unit.parameters) {
      model_bytes += parameter.nbytes();
    }
  }
  std::vector<std::size_t> sizes(std::max<std::size_t>(units.size(), 3));
  for (std::size_t unit = 0; unit < units.size(); ++unit) {
    for (const at::Tensor& parameter : units[unit].parameters) {
      if (parameter.is_cpu() && parameter.nbytes() <= outsize_threshold(model_bytes)) {
        sizes[unit] += Arena::footprint(parameter.nbytes());
      }
    }
  }
  std::ranges::sort(sizes, std::greater());
  return sizes[0] + sizes[1] + sizes[2];
}

}  // namespace

std::shared_ptr<Unsharder> Unsharder::create(const std::vector<UnitParameters>& units,
                                             Communicator& parent,
                                             const std::shared_ptr<Reducer>& reducer) {
  auto unsharder = std::make_shared<Unsharder>(parent.duplicate(), reducer, pool_bytes(units));
  for (const UnitParameters& module : units) {
    const std::size_t index = unsharder->units_.size();
    Unit& unit = unsharder->units_.emplace_back(Unit{module.identity, module.name, module.path});
    for (const at::Tensor& parameter : module.parameters) {
      ShardedParam::Anchor& anchor = *ShardedParam::anchor_of(parameter);
      anchor.param->own_to_write();
      anchor.param->on_access([weak = std::weak_ptr(unsharder), index](auto& param, auto access) {
        if (const auto self = weak.lock()) {
          self->prepare_access(index, param, access);
        }
      });
      if (anchor.unsharder) {
        std::erase(anchor.unsharder->units_[anchor.unit].params, anchor.param);
      }
      anchor.unsharder = unsharder;
      anchor.unit = index;
      unit.params.push_back(anchor.param);
    }
  }
  return unsharder;
}

Unsharder::Unsharder(std::shared_ptr<Communicator> comm, const std::shared_ptr<Reducer>& reducer,
                     std::size_t pool_bytes)
    : comm_(std::move(comm)),
      pool_(*comm_, pool_bytes),
      reducer_(reducer),
      step_(reducer->step()),
      prefetches_(reducer->overlaps()),
      compares_edits_(reducer->checks_drift()),
      has_param_dtype_(reducer->has_param_dtype()),
      rethrow_(reducer->rethrow()) {}

Precision Unsharder::precision_of_call(std::size_t unit) {
  const std::scoped_lock lock(mutex_);
  const Unit& called = units_[unit];
  // A call during backward repeats the one for which backward has gathered the unit.
  if (called.open_visits > 0 || (called.users > 0 && current_task() != kNoTask)) {
    return called.precision;
  }
  return has_param_dtype_ ? Precision::Compute : Precision::Stored;
}

Unsharder::Visit Unsharder::enter(std::size_t unit, Purpose purpose) {
  step_->await_failed_passes();
  const std::scoped_lock lock(mutex_);
  const TransformsOff plain;
  Unit& entered = units_[unit];
  // Activation checkpointing calls units again during backward, on the ranks whose graphs have
  // them.
  const bool in_backward = current_task() != kNoTask;
  const bool is_on_all_ranks = !in_backward && entered.open_visits == 0;
  Visit visit{unit, is_on_all_ranks ? ++visits_ : visits_, next_node_number(),
              purpose == Purpose::Call ? precision_of_call(unit) : Precision::Stored};
  if (purpose == Purpose::Call) {
    trace::begin_step();
  }
  unshard(in_backward ? Reason::Backward : Reason::Forward, visit);
  ++entered.open_visits;
  if (is_on_all_ranks && compares_edits_) {
    // A rank that has joined makes no edit and adds zero, so the others add only what they change.
    // In a pipeline a rank may join at any moment.
    const bool may_lack_ranks =
        any_has_joined_ ||
        (is_in_pipeline() && (purpose == Purpose::Edit || is_check_due(entered)));
    visit.baseline = may_lack_ranks ? checksum_of(entered) : 0;
    visit.earlier_aborts = aborts_;
  }
  return visit;
}

void Unsharder::agree_on_edits(Visit& visit) {
  const std::scoped_lock lock(mutex_);
  const TransformsOff plain;
  const Unit& unit = units_[visit.unit];
  collect_copy_edits(unit);
  apply_copy_edits();
  for (const auto& param : unit.params) {
    param->copies().expire();
  }
  if (const std::shared_ptr<Reducer> reducer = reducer_.lock()) {
    reducer->note_edit();
  }
  if (const auto baseline = std::exchange(visit.baseline, std::nullopt)) {
    edits_ += checksum_of(unit) - *baseline;
    checked_units_.insert(visit.unit);
    try {
      negotiate({.reason = Reason::EndOfEdit, .unit = static_cast<std::int64_t>(visit.unit)}, {});
    } catch (const StepAbortedError&) {
      step_->abort_all();
      throw;
    }
  }
}

void Unsharder::leave(const Visit& visit, std::span<const at::Tensor> outputs, Changes changes) {
  const std::scoped_lock lock(mutex_);
  const TransformsOff plain;
  Unit& unit = units_[visit.unit];
  --unit.open_visits;
  unit.changes = changes;
  watch_outputs(visit, outputs, rethrow_);
  if (visit.baseline && visit.earlier_aborts == aborts_ && changes == Changes::Keep &&
      is_check_due(unit)) {
    edits_ += checksum_of(unit) - *visit.baseline;
    checked_units_.insert(visit.unit);
  }
  reshard(visit.unit);
}

at::Tensor Unsharder::lend(ShardedParam& param) {
  const std::scoped_lock lock(mutex_);
  const TransformsOff plain;
  // Only an exchange can compare the edits that the copy may get.
  drops_scripts_ = true;
  return param.copies().lend(param.unsharded());
}

void Unsharder::unshard(Reason reason, const Visit& visit) {
  const c10::NoGradGuard no_grad;
  Unit& unit = units_[visit.unit];
  Span span(Activity::Unshard, "unshard");
  if (span.is_recorded()) {
    span.set_module(unit.path.empty() ? "the model" : unit.path);
  }
  if (unit.precision != visit.precision && unit.open_visits == 0) {
    end_backward_uses([&](const BackwardUse& each) { return each.visit.unit == visit.unit; });
    unit.precision = visit.precision;
  }
  ++unit.users;
  try {
    if (unit.precision != visit.precision) {
      throw UsageError(
          text("The parameters of ", unit.name,
               " cannot be in param_dtype and in their own dtype at once. Use `gathered` and "
               "state_dict outside its calls, and leave `gathered` before the backward pass of an "
               "earlier call."));
    }
    if (prefetch_ && prefetch_->unit == visit.unit) {
      // The other ranks follow their script, and will not gather this unit again in forward.
      if (prefetch_->failure && scripts_.is_running() && reason == Reason::Forward) {
        std::rethrow_exception(prefetch_->failure);
      }
      const bool suits = prefetch_->precision == visit.precision && !unit.is_unsharded;
      if (const std::vector<at::Tensor> outputs = end_prefetch(); suits && !outputs.empty()) {
        install(unit, outputs);
      }
    }
    std::uint64_t copy_edits = reason == Reason::Forward ? collect_copy_edits(unit) : 0;
    if (unit.open_visits > 0) {
      apply_copy_edits();
    } else {
      if (reason == Reason::Forward) {
        copy_edits = unit.uncompared_copy_edits += copy_edits;
      }
      // Allocated before the exchange, after which the others count on this rank's part.
      negotiate({.reason = reason,
                 .unit = static_cast<std::int64_t>(visit.unit),
                 .precision = visit.precision,
                 .visit = visit.number,
                 .lacks_weights = unit.is_unsharded ? 0 : 1,
                 .copy_edits = copy_edits},
                allocate_outputs(unit, visit.precision));
    }
  } catch (...) {
    reshard(visit.unit);
    // In backward this hook may run before any of the reducer's, which would then notice nothing.
    if (heard_abort_ || reason == Reason::Backward) {
      step_->abort_all();
    }
    throw;
  }
  if (unit.stream && *unit.stream != current_stream(unit.stream->device())) {
    wait_stream(current_stream(unit.stream->device()), *unit.stream, Safeguard::Result);
    for (const auto& param : unit.params) {
      param->record_stream();
    }
  }
}

void Unsharder::reshard(std::size_t unit) {
  Unit& used = units_[unit];
  // Otherwise each rank would end up with autocast's copy of the whole model.
  if (used.open_visits == 0) {
    clear_autocast_cache();
  }
  if (--used.users > 0 || !std::exchange(used.is_unsharded, false)) {
    return;
  }
  const c10::NoGradGuard no_grad;
  const TransformsOff plain;
  const Changes changes = std::exchange(used.changes, Changes::KeepIfAutogradSawAny);
  if (prefetch_ && prefetch_->unit == unit) {
    end_prefetch();  // The prefetch reads the ranges, which may change here.
  }
  CopyBatch copies;
  EditBatch edits;
  for (const auto& param : used.params) {
    param->reshard(changes, copies, edits);
  }
  copies.finish();
  edits.finish();
}

void Unsharder::abort_forward() {
  if (const std::shared_ptr<Reducer> reducer = reducer_.lock()) {
    reducer->abort_forward();
  }
}

bool Unsharder::is_in_forward() {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(units_, [](const Unit& unit) { return unit.open_visits > 0; });
}

void Unsharder::collect_copy_edit(ShardedParam& param) {
  const at::Tensor weights = param.is_cast() ? at::Tensor() : param.unsharded();
  if (at::Tensor values = param.copies().take_edit(weights); values.defined()) {
    copy_edits_.emplace_back(&param, std::move(values));
  }
}

std::uint64_t Unsharder::collect_copy_edits(const Unit& unit) {
  std::uint64_t change = 0;
  for (const auto& param : unit.params) {
    collect_copy_edit(*param);
    change += param->copies().take_change();
  }
  return change;
}

void Unsharder::apply_copy_edits() {
  for (const auto& [param, values] : std::exchange(copy_edits_, {})) {
    end_prefetch();  // It reads the ranges, and has their old values.
    param->assign(values);
  }
}

bool Unsharder::is_check_due(const Unit& unit) {
  return !unit.stream || std::has_single_bit(unit.calls) || unit.calls % kCallsPerDeviceCheck == 0;
}

std::uint64_t Unsharder::checksum_of(const Unit& unit) {
  std::uint64_t sum = 0;
  for (const auto& param : unit.params) {
    sum = c10::hash_combine(sum, checksum_in_place(param->unsharded()));
  }
  return sum;
}

void Unsharder::prepare_access(std::size_t unit, ShardedParam& param, ShardedParam::Access access) {
  const std::scoped_lock lock(mutex_);
  collect_copy_edit(param);
  apply_copy_edits();
  if (access == ShardedParam::Access::Read) {
    return;
  }
  param.copies().expire();
  end_prefetch();
  end_backward_uses([](const BackwardUse& each) { return each.creates_graph; });
  if (units_[unit].users > 0) {
    throw UsageError(text("The parameters of ", units_[unit].name,
                          " are gathered, so they cannot be updated or loaded now. Leave "
                          "`gathered` first."));
  }
}

}  // namespace isograd

#include "sharding/unsharder.h"

#include <c10/core/GradMode.h>
#include <c10/util/hash.h>
#include <isograd/error.h>

#include <algorithm>
#include <bit>

#include "base/text.h"
#include "comm/agreement.h"
#include "comm/c10d/device_group.h"
#include "comm/transients.h"
#include "compat/autocast.h"
#include "compat/autograd.h"
#include "compat/transforms.h"
#include "device/streams.h"
#include "job/job.h"
#include "trace/meter.h"
#include "trace/span.h"

namespace isograd {
namespace {

constexpr const char* kExchange = "the call of a module with sharded parameters";
constexpr const char* kGathering = "the gathering of sharded parameters";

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
  const auto watch = [&](const at::Tensor& tensor) {
    if (const auto node = node_number_of(tensor); node && *node >= visit.first_node) {
      before_node(tensor, [self = shared_from_this(), visit, number = *node] {
        in_hook(self->rethrow_, [&] { self->on_backward_reaches(visit, number); });
      });
    }
  };
  for (const at::Tensor& output : outputs) {
    for (const at::Tensor& layer :
         output.defined() ? layers_of(output) : std::vector<at::Tensor>()) {
      watch(layer);
      // A later in-place change takes a view's own node out of the graph.
      if (layer.is_view()) {
        watch(at::Tensor(layer._base()));
      }
    }
  }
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

void Unsharder::end_backward_uses(c10::function_ref<bool(const BackwardUse&)> ends) {
  const std::scoped_lock lock(mutex_);
  for (const BackwardUse& each : std::exchange(backward_uses_, {})) {
    ends(each) ? reshard(each.visit.unit) : backward_uses_.push_back(each);
  }
}

void Unsharder::on_backward_reaches(const Visit& visit, std::uint64_t node) {
  const std::scoped_lock lock(mutex_);
  const TransformsOff plain;
  const int task = current_task();
  if (std::ranges::any_of(backward_uses_, [&](const BackwardUse& other) {
        return other.task == task && other.visit.unit == visit.unit &&
               other.visit.first_node == visit.first_node;
      })) {
    return;
  }
  if (std::exchange(watched_task_, task) != task) {
    // In a deleter, because autograd destroys the callback without running it if the task throws.
    const std::shared_ptr<void> end(nullptr, [self = shared_from_this(), task](void*) {
      self->end_backward_uses(
          [&](const BackwardUse& each) { return each.task == task && !each.creates_graph; });
    });
    at_end_of_task([end = end]() mutable { end.reset(); });
  }
  // Autograd runs a task's nodes from the newest to the oldest, so it is done with later visits.
  const auto is_passed = [&](const BackwardUse& each) {
    return each.task == task && each.visit.first_node > node && !each.creates_graph;
  };
  end_backward_uses(
      [&](const BackwardUse& each) { return is_passed(each) && each.visit.unit != visit.unit; });
  const bool creates_graph = c10::GradMode::is_enabled();
  unshard(Reason::Backward, visit);
  end_backward_uses(is_passed);
  backward_uses_.push_back({visit, task, creates_graph});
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

void Unsharder::end_pass() {
  const std::scoped_lock lock(mutex_);
  end_backward_uses([](const BackwardUse&) { return true; });
  negotiate({.reason = Reason::EndOfPass}, {});
  end_prefetch();
}

void Unsharder::abort_pass() {
  const std::scoped_lock lock(mutex_);
  if (std::exchange(aborts_after_pass_, false)) {
    end_prefetch();
    return;
  }
  ++aborts_;
  leave_script();
  bucket_failure_ = nullptr;
  scripts_ = {};
  last_.reset();
  visits_ = 0;  // The ranks may have got to different units of a forward pass.
  end_backward_uses([](const BackwardUse&) { return true; });
  edits_ = 0;
  checked_units_.clear();
  apply_copy_edits();
  if (std::exchange(heard_abort_, false)) {
    return;
  }
  if (const std::shared_ptr<Reducer> reducer = reducer_.lock()) {
    reducer->announce_round();
  }
  comm_->start(kExchange, [](const CallScope& scope) {
    all_gather_value(scope, UnshardRequest{.reason = Reason::Aborted});
  });
}

Shadowed Unsharder::shadow() {
  const std::scoped_lock lock(mutex_);
  const c10::NoGradGuard no_grad;
  try {
    const UnshardRequest met = exchange({.reason = Reason::Joined}, {});
    throw_bucket_failure();
    if (met.reason == Reason::Forward) {
      visits_ = met.visit;
    } else if (met.reason == Reason::EndOfPass) {
      end_prefetch();
    }
    if (met.reason == Reason::Joined) {
      return Shadowed::Nothing;
    }
    return met.reason == Reason::EndOfPass && met.commits != 0 ? Shadowed::Step
                                                               : Shadowed::Exchange;
  } catch (const StepAbortedError&) {
    step_->abort_all();
    return Shadowed::Exchange;
  }
}

void Unsharder::negotiate(const UnshardRequest& own, const std::vector<at::Tensor>& outputs) {
  if (scripts_.is_running()) {
    UnshardRequest completed = own;
    complete(completed);
    if (scripts_.expects(completed)) {
      play_next(outputs);
      throw_bucket_failure();
      return;
    }
  }
  for (bool is_met = false; !is_met;) {
    is_met = exchange(own, outputs).same_as(own);
    aborts_after_pass_ = bucket_failure_ && is_met && own.reason == Reason::EndOfPass;
    throw_bucket_failure();
  }
}

void Unsharder::send_buckets(std::size_t end) {
  try {
    reducer_.lock()->send_buckets(end);
  } catch (const c10::Error&) {
    bucket_failure_ = std::current_exception();
  }
}

void Unsharder::throw_bucket_failure() {
  if (bucket_failure_) {
    std::rethrow_exception(std::exchange(bucket_failure_, nullptr));
  }
}

void Unsharder::complete(UnshardRequest& own) const {
  own.edits = edits_;
  own.drops_scripts = drops_scripts_ ? 1 : 0;
  own.follows_other_launch = device_launches() != launches_after_exchange_ ? 1 : 0;
  const std::shared_ptr<Reducer> reducer = reducer_.lock();
  if (own.reason == Reason::Joined) {
    own.ready_buckets = SIZE_MAX;
  } else if (reducer && (own.reason == Reason::Backward || own.reason == Reason::EndOfPass)) {
    own.ready_buckets = reducer->ready_buckets(
        own.reason == Reason::Backward ? Reducer::Progress::MidPass : Reducer::Progress::EndOfPass);
    own.is_in_pass = reducer->is_in_pass() ? 1 : 0;
    own.commits = reducer->has_begun_sync() ? 1 : 0;
  }
}

std::int64_t Unsharder::device_launches() const {
  return comm_->device_group() != nullptr ? comm_->device_group()->collectives() : 0;
}

void Unsharder::play_next(const std::vector<at::Tensor>& outputs) {
  const UnshardRequest next = scripts_.take_next();
  Unit& unit = units_[next.unit];
  if (next.ready_buckets > 0) {
    send_buckets(next.ready_buckets);
  }
  if (next.lacks_weights != 0) {
    for (CoalescedWork& work : start_all_gather(unit, next.precision, outputs)) {
      work.finish();
    }
    if (!outputs.empty()) {
      install(unit, outputs);
    }
  }
  unit.calls += next.reason == Reason::Forward ? 1 : 0;
  prefetch_next(next, /*agreed=*/true);
  launches_after_exchange_ = device_launches();
}

void Unsharder::leave_script() {
  const c10::NoGradGuard no_grad;
  drops_scripts_ |= scripts_.is_running();
  while (scripts_.is_running()) {
    play_next({});
  }
}

UnshardRequest Unsharder::exchange(UnshardRequest own, const std::vector<at::Tensor>& outputs) {
  leave_script();
  const std::shared_ptr<Reducer> reducer = reducer_.lock();
  if (reducer && own.reason != Reason::Joined) {
    reducer->announce_round();
  }
  complete(own);
  Requests requests;
  comm_->run(kExchange, [&](const CallScope& scope) { requests = all_gather_value(scope, own); });
  const UnshardRequest& chosen = choose(requests);
  if (chosen.reason == Reason::Aborted) {
    heard_abort_ = true;
    throw StepAbortedError(describe_abort({comm_->info().members[&chosen - requests.data()]}));
  }
  any_has_joined_ = std::ranges::count(requests, Reason::Joined, &UnshardRequest::reason) > 0;
  compare_edits(requests, chosen);
  if (own.reason == Reason::Joined && chosen.reason == Reason::Forward) {
    collect_copy_edits(units_[chosen.unit]);
  }
  apply_copy_edits();
  if (const auto ready =
          std::ranges::min(requests, {}, &UnshardRequest::ready_buckets).ready_buckets;
      ready > 0 && chosen.reason != Reason::Joined) {
    send_buckets(ready);
  }
  if (std::ranges::any_of(requests, [&](const UnshardRequest& other) {
        return other.same_as(chosen) && other.lacks_weights != 0;
      })) {
    all_gather(units_[chosen.unit], chosen.precision,
               own.same_as(chosen) ? outputs : std::vector<at::Tensor>());
  }
  if (chosen.reason == Reason::Forward) {
    ++units_[chosen.unit].calls;
  }
  prefetch_next(chosen, (chosen.reason == Reason::Forward || chosen.reason == Reason::Backward) &&
                            std::ranges::none_of(requests, [&](const UnshardRequest& other) {
                              return other.disagrees_with(chosen);
                            }));
  if (comm_->device_group() != nullptr && !is_in_pipeline()) {
    scripts_.observe(requests);
    drops_scripts_ = false;
    launches_after_exchange_ = device_launches();
  }
  return chosen;
}

const UnshardRequest& Unsharder::choose(const Requests& requests) const {
  const UnshardRequest& first =
      *std::ranges::max_element(requests, {}, [](const UnshardRequest& request) {
        return std::tuple(request.reason == Reason::Aborted, request.reason == Reason::Backward,
                          request.reason == Reason::Backward ? request.visit : 0,
                          request.reason != Reason::Joined);
      });
  const auto odd = std::ranges::find_if(
      requests, [&](const UnshardRequest& other) { return other.disagrees_with(first); });
  if (odd != requests.end() && first.reason != Reason::Aborted &&
      first.reason != Reason::Backward) {
    const GroupInfo& info = comm_->info();
    const auto describe = [&](const UnshardRequest& request) {
      const bool is_edit = has_param_dtype_ && request.precision == Precision::Stored;
      return text("rank ", info.members[&request - requests.data()],
                  request.reason == Reason::EndOfPass   ? " has ended its backward pass"
                  : request.reason == Reason::EndOfEdit ? " has ended its use of "
                  : is_edit                             ? " gathers "
                                                        : " calls ",
                  request.unit < 0 ? "" : units_[request.unit].name);
    };
    info.job->fail(
        Fault::Mismatch,
        text("The order of the modules with sharded parameters differs between ranks: ",
             describe(first), ", ", describe(*odd),
             ". Call the listed modules in the same order on every rank, and keep routing that "
             "depends on the rank inside one of them."));
  }
  return first;
}

void Unsharder::compare_edits(const Requests& requests, const UnshardRequest& chosen) {
  if (chosen.reason == Reason::Forward || chosen.reason == Reason::EndOfEdit) {
    units_[chosen.unit].uncompared_copy_edits = 0;
  }
  std::set<std::size_t> suspects = std::exchange(checked_units_, {});
  edits_ = 0;
  const auto odd = std::ranges::find_if(requests, [&](const UnshardRequest& other) {
    return other.edits != chosen.edits ||
           (other.same_as(chosen) && other.copy_edits != chosen.copy_edits);
  });
  if (odd == requests.end() || !compares_edits_) {
    return;
  }
  if (odd->edits == chosen.edits) {
    suspects = {static_cast<std::size_t>(chosen.unit)};
    for (const auto& [param, values] : std::exchange(copy_edits_, {})) {
      param->copies().expire();
    }
  }
  apply_copy_edits();
  const std::vector<int>& members = comm_->info().members;
  const std::array ranks{members[&chosen - requests.data()], members[odd - requests.begin()]};
  throw UsageError(text(
      "Sharded weights", suspects.size() == 1 ? " of " + units_[*suspects.begin()].name : "",
      " were edited differently on ", rank_list(ranks),
      any_has_joined_ ? ", or while a rank had run out of batches" : "",
      ", but a rank keeps only its own share of an edit. Make the same edit on every rank. Do not "
      "shard a module whose edits depend on its batch, such as an Embedding with max_norm."));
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

void Unsharder::prefetch_next(const UnshardRequest& now, bool agreed) {
  if (last_) {
    units_[last_->unit].next.at(static_cast<std::size_t>(last_->reason)) =
        agreed && now.unit != last_->unit ? std::optional<std::size_t>(now.unit) : std::nullopt;
  }
  last_ = agreed ? std::optional(now) : std::nullopt;
  const std::optional<std::size_t> next =
      agreed ? units_[now.unit].next.at(static_cast<std::size_t>(now.reason)) : std::nullopt;
  if (!prefetches_ || !next) {
    return;
  }
  end_prefetch();
  Prefetch prefetch{*next, now.precision};
  try {
    prefetch.outputs = allocate_outputs(units_[*next], now.precision);
  } catch (const c10::Error&) {
    prefetch.failure = std::current_exception();  // Short of memory, this rank only sends.
  }
  prefetch.works = start_all_gather(units_[*next], now.precision, prefetch.outputs);
  prefetch_ = std::move(prefetch);
}

std::vector<CoalescedWork> Unsharder::start_all_gather(const Unit& unit, Precision precision,
                                                       const std::vector<at::Tensor>& outputs) {
  std::vector<CoalescedWork> works;
  ShardBatcher batcher = batches_of(unit, precision, outputs);
  for (ShardBatch& batch : batcher.all()) {
    works.push_back(CoalescedWork::all_gather(*comm_, kGathering, std::move(batch)));
  }
  return works;
}

std::vector<at::Tensor> Unsharder::allocate_outputs(const Unit& unit, Precision precision) const {
  return unit.is_unsharded ? std::vector<at::Tensor>()
                           : c10::fmap(unit.params, [&](const auto& param) {
                               return param->allocate_unsharded(precision, &pool_);
                             });
}

ShardBatcher Unsharder::batches_of(const Unit& unit, Precision precision,
                                   const std::vector<at::Tensor>& outputs) {
  ShardBatcher batcher;
  for (std::size_t index = 0; index < unit.params.size(); ++index) {
    unit.params[index]->add_to_batch(batcher, outputs.empty() ? at::Tensor() : outputs[index],
                                     precision);
  }
  return batcher;
}

void Unsharder::all_gather(Unit& unit, Precision precision,
                           const std::vector<at::Tensor>& outputs) {
  ShardBatcher batcher = batches_of(unit, precision, outputs);
  comm_->run(kGathering, [&](const CallScope& scope) {
    for (const ShardBatch& batch : batcher.all()) {
      all_gather_coalesced(scope, batch);
    }
  });
  if (!outputs.empty()) {
    install(unit, outputs);
  }
}

void Unsharder::install(Unit& unit, const std::vector<at::Tensor>& outputs) {
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    unit.params[index]->unshard(outputs[index]);
    if (has_streams(outputs[index].device())) {
      unit.stream = current_stream(outputs[index].device());
    }
  }
  note_transients(outputs);
  unit.is_unsharded = true;
}

std::vector<at::Tensor> Unsharder::end_prefetch() {
  std::optional<Prefetch> prefetch = std::exchange(prefetch_, std::nullopt);
  if (!prefetch) {
    return {};
  }
  for (CoalescedWork& work : prefetch->works) {
    work.finish();
  }
  return std::move(prefetch->outputs);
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

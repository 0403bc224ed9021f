// The unsharder's calls between the ranks: exchanges of requests, and the all-gathers that follow.

#include <c10/core/GradMode.h>
#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "comm/agreement.h"
#include "comm/c10d/device_group.h"
#include "comm/transients.h"
#include "device/streams.h"
#include "job/job.h"
#include "sharding/unsharder.h"

namespace isograd {
namespace {

constexpr const char* kExchange = "the call of a module with sharded parameters";
constexpr const char* kGathering = "the gathering of sharded parameters";

}  // namespace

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

}  // namespace isograd

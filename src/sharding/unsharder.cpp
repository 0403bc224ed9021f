#include "sharding/unsharder.h"

#include <c10/core/GradMode.h>
#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "comm/agreement.h"
#include "compat/autograd.h"
#include "device/streams.h"
#include "device/transients.h"
#include "job/job.h"

namespace isograd {
namespace {

constexpr const char* kExchange = "the call of a module with sharded parameters";
constexpr const char* kGathering = "the gathering of sharded parameters";

}  // namespace

std::shared_ptr<Unsharder> Unsharder::create(const std::vector<UnitParameters>& units,
                                             Communicator& parent,
                                             const std::shared_ptr<Reducer>& reducer) {
  auto unsharder = std::make_shared<Unsharder>(parent.duplicate(), reducer);
  for (const UnitParameters& module : units) {
    const std::size_t index = unsharder->units_.size();
    Unit& unit = unsharder->units_.emplace_back(Unit{module.identity, module.name});
    for (const at::Tensor& parameter : module.parameters) {
      ShardedParam::Anchor& anchor = *ShardedParam::anchor_of(parameter);
      anchor.param->own_to_write();
      anchor.param->on_write([weak = std::weak_ptr(unsharder), index] {
        if (const auto self = weak.lock()) {
          self->prepare_write(index);
        }
      });
      anchor.unsharder = unsharder;
      anchor.unit = index;
      unit.params.push_back(anchor.param);
    }
  }
  return unsharder;
}

Unsharder::Unsharder(std::shared_ptr<Communicator> comm, const std::shared_ptr<Reducer>& reducer)
    : comm_(std::move(comm)),
      reducer_(reducer),
      step_(reducer->step()),
      prefetches_(reducer->overlaps()),
      rethrow_(reducer->rethrow()) {}

Unsharder::Visit Unsharder::enter(std::size_t unit) {
  const std::scoped_lock lock(mutex_);
  // Activation checkpointing calls units again during backward, on the ranks whose graphs have
  // them.
  const bool in_backward = current_task() != kNoTask;
  const Visit visit{unit, in_backward ? visits_ : ++visits_, next_node_number()};
  unshard(in_backward ? Reason::Backward : Reason::Forward, visit);
  return visit;
}

void Unsharder::leave(const Visit& visit, std::span<const at::Tensor> outputs,
                      ShardedParam::Changes changes) {
  const std::scoped_lock lock(mutex_);
  const auto watch = [&](const at::Tensor& tensor) {
    if (const auto node = node_number_of(tensor); node && *node >= visit.first_node) {
      before_node(tensor, [self = shared_from_this(), visit, number = *node] {
        in_hook(self->rethrow_, [&] { self->on_backward_reaches(visit, number); });
      });
    }
  };
  for (const at::Tensor& output : outputs) {
    if (output.defined()) {
      watch(output);
      // A later in-place change takes a view's own node out of the graph.
      if (output.is_view()) {
        watch(at::Tensor(output._base()));
      }
    }
  }
  units_[visit.unit].edited |= changes == ShardedParam::Changes::Expected;
  reshard(visit.unit);
}

void Unsharder::unshard(Reason reason, const Visit& visit) {
  const c10::NoGradGuard no_grad;
  Unit& unit = units_[visit.unit];
  ++unit.users;
  try {
    if (prefetch_ && prefetch_->unit == visit.unit) {
      if (const std::vector<at::Tensor> outputs = end_prefetch();
          !outputs.empty() && !unit.is_unsharded) {
        install(unit, outputs);
      }
    }
    // Before the exchange, after which the other ranks count on this one's part in the all-gather.
    const std::vector<at::Tensor> outputs = allocate_outputs(unit);
    negotiate({.reason = reason,
               .unit = static_cast<std::int64_t>(visit.unit),
               .visit = visit.number,
               .lacks_weights = unit.is_unsharded ? 0 : 1},
              outputs);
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
  if (--used.users > 0 || !std::exchange(used.is_unsharded, false)) {
    return;
  }
  const c10::NoGradGuard no_grad;
  using Changes = ShardedParam::Changes;
  const Changes changes =
      std::exchange(used.edited, false) ? Changes::Expected : Changes::IfAutogradSawAny;
  if (prefetch_ && prefetch_->unit == unit) {
    end_prefetch();  // The prefetch reads the ranges, which may change here.
  }
  for (const auto& param : used.params) {
    param->reshard(changes);
  }
}

void Unsharder::end_backward_uses(c10::function_ref<bool(const BackwardUse&)> ends) {
  const std::scoped_lock lock(mutex_);
  for (const BackwardUse& each : std::exchange(backward_uses_, {})) {
    ends(each) ? reshard(each.visit.unit) : backward_uses_.push_back(each);
  }
}

void Unsharder::on_backward_reaches(const Visit& visit, std::uint64_t node) {
  const std::scoped_lock lock(mutex_);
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

void Unsharder::end_pass() {
  const std::scoped_lock lock(mutex_);
  end_backward_uses([](const BackwardUse&) { return true; });
  negotiate({.reason = Reason::EndOfPass}, {});
  end_prefetch();
}

void Unsharder::abort_pass() {
  const std::scoped_lock lock(mutex_);
  last_.reset();
  visits_ = 0;  // The ranks may have got to different units of a forward pass.
  end_backward_uses([](const BackwardUse&) { return true; });
  if (std::exchange(heard_abort_, false)) {
    return;
  }
  comm_->start(kExchange, [](const CallScope& scope) {
    all_gather_value(scope, UnshardRequest{.reason = Reason::Aborted});
  });
}

void Unsharder::negotiate(UnshardRequest own, const std::vector<at::Tensor>& outputs) {
  const std::shared_ptr<Reducer> reducer =
      own.reason == Reason::Forward ? nullptr : reducer_.lock();
  const auto progress =
      own.reason == Reason::EndOfPass ? Reducer::Progress::EndOfPass : Reducer::Progress::MidPass;
  while (true) {
    own.ready_buckets = reducer ? reducer->ready_buckets(progress) : 0;
    Requests requests;
    comm_->run(kExchange, [&](const CallScope& scope) { requests = all_gather_value(scope, own); });
    const UnshardRequest& chosen = choose(requests);
    if (chosen.reason == Reason::Aborted) {
      heard_abort_ = true;
      throw StepAbortedError(describe_abort({comm_->info().members[&chosen - requests.data()]}));
    }
    if (const auto ready =
            std::ranges::min(requests, {}, &UnshardRequest::ready_buckets).ready_buckets) {
      reducer->send_buckets(ready);
    }
    if (std::ranges::any_of(requests, [&](const UnshardRequest& other) {
          return other.same_as(chosen) && other.lacks_weights != 0;
        })) {
      all_gather(units_[chosen.unit], own.same_as(chosen) ? outputs : std::vector<at::Tensor>());
    }
    prefetch_next(requests);
    if (own.same_as(chosen)) {
      return;
    }
  }
}

const Unsharder::UnshardRequest& Unsharder::choose(const Requests& requests) const {
  const UnshardRequest& first =
      *std::ranges::max_element(requests, {}, [](const UnshardRequest& request) {
        return std::tuple(request.reason == Reason::Aborted, request.reason == Reason::Backward,
                          request.reason == Reason::Backward ? request.visit : 0);
      });
  const auto odd = std::ranges::find_if(
      requests, [&](const UnshardRequest& other) { return !other.same_as(first); });
  if (odd != requests.end() && first.reason != Reason::Aborted &&
      first.reason != Reason::Backward) {
    const GroupInfo& info = comm_->info();
    const auto describe = [&](const UnshardRequest& request) {
      return request.reason == Reason::EndOfPass ? "has ended its backward pass"
                                                 : text("calls ", units_[request.unit].name);
    };
    info.job->fail(
        Fault::Mismatch,
        text("The order of the modules with sharded parameters differs between ranks: rank ",
             info.members[0], " ", describe(first), ", rank ", info.members[odd - requests.begin()],
             " ", describe(*odd),
             ". Call the listed modules in the same order on every rank, and keep routing that "
             "depends on the rank inside one of them."));
  }
  return first;
}

void Unsharder::prefetch_next(const Requests& requests) {
  const UnshardRequest& now = requests.front();
  const bool agreed = now.reason != Reason::EndOfPass &&
                      std::ranges::all_of(requests, [&](const auto& r) { return r.same_as(now); });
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
  Prefetch prefetch{*next};
  try {
    prefetch.outputs = allocate_outputs(units_[*next]);
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): short of memory, it only sends.
  }
  ShardBatcher batcher = batches_of(units_[*next], prefetch.outputs);
  for (ShardBatch& batch : batcher.all()) {
    prefetch.works.push_back(CoalescedWork::all_gather(*comm_, kGathering, std::move(batch)));
  }
  prefetch_ = std::move(prefetch);
}

std::vector<at::Tensor> Unsharder::allocate_outputs(const Unit& unit) {
  return unit.is_unsharded ? std::vector<at::Tensor>()
                           : c10::fmap(unit.params, [](const auto& param) {
                               return param->allocate_unsharded();
                             });
}

ShardBatcher Unsharder::batches_of(const Unit& unit, const std::vector<at::Tensor>& outputs) {
  ShardBatcher batcher;
  for (std::size_t index = 0; index < unit.params.size(); ++index) {
    unit.params[index]->add_to_batch(batcher, outputs.empty() ? at::Tensor() : outputs[index]);
  }
  return batcher;
}

void Unsharder::all_gather(Unit& unit, const std::vector<at::Tensor>& outputs) {
  ShardBatcher batcher = batches_of(unit, outputs);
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

void Unsharder::prepare_write(std::size_t unit) {
  const std::scoped_lock lock(mutex_);
  end_prefetch();
  end_backward_uses([](const BackwardUse& each) { return each.creates_graph; });
  if (units_[unit].users > 0) {
    throw UsageError(text("The parameters of ", units_[unit].name,
                          " are gathered, so they cannot be updated or loaded now. Leave "
                          "`gathered` first."));
  }
}

}  // namespace isograd

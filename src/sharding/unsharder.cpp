#include "sharding/unsharder.h"

#include <ATen/SequenceNumber.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <isograd/error.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "device/streams.h"
#include "device/transients.h"

namespace isograd {
namespace {

namespace autograd = torch::autograd;

constexpr const char* kMeeting = "the call of a module with sharded parameters";
constexpr const char* kGathering = "the gathering of sharded parameters";

bool in_backward() {
  return autograd::get_current_graph_task_id() != -1;
}

}  // namespace

std::shared_ptr<Unsharder> Unsharder::create(const std::vector<Module>& modules,
                                             Communicator& parent,
                                             const std::shared_ptr<Reducer>& reducer) {
  auto unsharder = std::make_shared<Unsharder>(parent.duplicate(), reducer);
  for (const Module& module : modules) {
    const std::size_t index = unsharder->units_.size();
    Unit& unit = unsharder->units_.emplace_back(Unit{module.identity, module.name});
    for (const at::Tensor& parameter : module.parameters) {
      ShardedParam::Deed& deed = *ShardedParam::deed_of(parameter);
      deed.weights->own_to_write();
      deed.weights->on_write([weak = std::weak_ptr(unsharder), index] {
        if (const auto self = weak.lock()) {
          self->prepare_write(index);
        }
      });
      deed.unsharder = unsharder;
      deed.unit = index;
      unit.weights.push_back(deed.weights);
    }
  }
  return unsharder;
}

Unsharder::Unsharder(std::shared_ptr<Communicator> comm, const std::shared_ptr<Reducer>& reducer)
    : comm_(std::move(comm)),
      reducer_(reducer),
      prefetches_(reducer->overlaps()),
      rethrow_(reducer->rethrow()) {}

Unsharder::Visit Unsharder::enter(std::size_t unit) {
  const std::scoped_lock lock(mutex_);
  // Checkpoints call modules again during backward, on the ranks whose graphs have them.
  const Visit visit{unit, in_backward() ? visits_ : ++visits_, at::sequence_number::peek()};
  unshard(in_backward() ? Need::Backward : Need::Forward, visit);
  return visit;
}

void Unsharder::leave(const Visit& visit, std::span<const at::Tensor> outputs,
                      ShardedParam::Changes changes) {
  const std::scoped_lock lock(mutex_);
  const auto watch = [&](const at::Tensor& tensor) {
    if (const auto& node = tensor.grad_fn(); node && node->sequence_nr() >= visit.first_node) {
      before_node(tensor, [self = shared_from_this(), visit, number = node->sequence_nr()] {
        in_hook(self->rethrow_, [&] { self->reach(visit, number); });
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

void Unsharder::unshard(Need need, const Visit& visit) {
  const c10::NoGradGuard no_grad;
  Unit& unit = units_[visit.unit];
  if (prefetch_ && prefetch_->unit == visit.unit) {
    if (const std::vector<at::Tensor> gathered = end_prefetch();
        !gathered.empty() && !unit.gathered) {
      install(unit, gathered);
    }
  }
  ++unit.holds;
  try {
    negotiate({.need = static_cast<std::int64_t>(need),
               .unit = static_cast<std::int64_t>(visit.unit),
               .visit = visit.number,
               .lacks_weights = unit.gathered ? 0 : 1});
  } catch (...) {
    reshard(visit.unit);
    if (heard_abort_) {
      Enrolment::abort_all();
    }
    throw;
  }
  if (unit.stream && *unit.stream != current_stream(unit.stream->device())) {
    wait_stream(current_stream(unit.stream->device()), *unit.stream, Safeguard::Result);
    for (const auto& weights : unit.weights) {
      weights->record_stream();
    }
  }
}

void Unsharder::reshard(std::size_t unit) {
  Unit& held = units_[unit];
  if (--held.holds > 0 || !std::exchange(held.gathered, false)) {
    return;
  }
  const c10::NoGradGuard no_grad;
  using Changes = ShardedParam::Changes;
  const Changes changes =
      std::exchange(held.edited, false) ? Changes::Expected : Changes::IfAutogradSawAny;
  if (prefetch_ && prefetch_->unit == unit) {
    end_prefetch();  // It reads the ranges, which may change here.
  }
  for (const auto& weights : held.weights) {
    weights->release(changes);
  }
}

template <typename Predicate>
void Unsharder::end_holds(Predicate ends) {
  const std::scoped_lock lock(mutex_);
  for (const BackwardHold& each : std::exchange(backward_holds_, {})) {
    ends(each) ? reshard(each.visit.unit) : backward_holds_.push_back(each);
  }
}

void Unsharder::reach(const Visit& visit, std::uint64_t node) {
  const std::scoped_lock lock(mutex_);
  const int task = autograd::get_current_graph_task_id();
  if (std::ranges::any_of(backward_holds_, [&](const BackwardHold& other) {
        return other.task == task && other.visit.unit == visit.unit &&
               other.visit.first_node == visit.first_node;
      })) {
    return;
  }
  if (std::exchange(followed_task_, task) != task) {
    // Autograd drops the callback unrun if the task throws.
    const std::shared_ptr<void> end(nullptr, [self = shared_from_this(), task](void*) {
      self->end_holds([&](const BackwardHold& each) { return each.task == task && !each.lasting; });
    });
    autograd::Engine::get_default_engine().queue_callback([end = end]() mutable { end.reset(); });
  }
  // Autograd runs a task's nodes from the newest to the oldest, so it is done with later visits.
  const auto is_passed = [&](const BackwardHold& each) {
    return each.task == task && each.visit.first_node > node && !each.lasting;
  };
  end_holds(
      [&](const BackwardHold& each) { return is_passed(each) && each.visit.unit != visit.unit; });
  const bool lasting = c10::GradMode::is_enabled();
  unshard(Need::Backward, visit);
  end_holds(is_passed);
  backward_holds_.push_back({visit, task, lasting});
}

void Unsharder::end_pass() {
  const std::scoped_lock lock(mutex_);
  end_holds([](const BackwardHold&) { return true; });
  negotiate({.need = static_cast<std::int64_t>(Need::Nothing)});
  end_prefetch();
}

void Unsharder::abort_pass() {
  const std::scoped_lock lock(mutex_);
  last_.reset();
  end_holds([](const BackwardHold&) { return true; });
  if (std::exchange(heard_abort_, false)) {
    return;
  }
  comm_->start(kMeeting, [](const CallScope& scope) {
    const Request own{.need = static_cast<std::int64_t>(Need::Aborted)};
    exchange(scope, own);
  });
}

std::vector<Unsharder::Request> Unsharder::exchange(const CallScope& scope, const Request& own) {
  const GroupInfo& info = scope.info();
  const at::Tensor sent = at::empty({sizeof(Request)}, at::kByte);
  const at::Tensor received = at::empty({info.size() * sent.numel()}, at::kByte);
  std::memcpy(sent.data_ptr(), &own, sizeof own);
  scope.perform(Operation::all_gather(info, received, sent));
  const auto* requests = static_cast<const Request*>(received.data_ptr());
  return {requests, requests + info.size()};
}

void Unsharder::negotiate(Request own) {
  const std::shared_ptr<Reducer> reducer = own.is(Need::Forward) ? nullptr : reducer_.lock();
  while (true) {
    own.ready_buckets = !reducer                ? 0
                        : own.is(Need::Nothing) ? reducer->ready_buckets(Reducer::Pass::Ended)
                                                : reducer->ready_buckets(Reducer::Pass::Running);
    std::vector<Request> requests;
    comm_->run(kMeeting, [&](const CallScope& scope) { requests = exchange(scope, own); });
    const Request& chosen = choose(requests);
    if (chosen.is(Need::Aborted)) {
      heard_abort_ = true;
      throw StepAbortedError(describe_abort({comm_->info().members[&chosen - requests.data()]}));
    }
    if (const auto ready = std::ranges::min(requests, {}, &Request::ready_buckets).ready_buckets) {
      reducer->send_buckets(ready);
    }
    if (std::ranges::any_of(requests, [&](const Request& other) {
          return other.same_as(chosen) && other.lacks_weights != 0;
        })) {
      std::vector<at::Tensor> gathered;
      gather(units_[chosen.unit],
             own.same_as(chosen) && own.lacks_weights != 0 ? &gathered : nullptr);
    }
    look_ahead(requests);
    if (own.same_as(chosen)) {
      return;
    }
  }
}

const Unsharder::Request& Unsharder::choose(const std::vector<Request>& requests) const {
  const Request& first = *std::ranges::max_element(requests, {}, [](const Request& request) {
    return std::tuple(request.is(Need::Aborted), request.is(Need::Backward),
                      request.is(Need::Backward) ? request.visit : 0);
  });
  const auto odd =
      std::ranges::find_if(requests, [&](const Request& other) { return !other.same_as(first); });
  if (odd != requests.end() && !first.is(Need::Aborted) && !first.is(Need::Backward)) {
    const GroupInfo& info = comm_->info();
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

std::string Unsharder::describe(const Request& request) const {
  return request.is(Need::Nothing) ? "has ended its backward pass"
                                   : text("calls ", units_[request.unit].name);
}

void Unsharder::look_ahead(const std::vector<Request>& requests) {
  const Request& now = requests.front();
  const bool agreed = !now.is(Need::Nothing) &&
                      std::ranges::all_of(requests, [&](const auto& r) { return r.same_as(now); });
  if (last_) {
    units_[last_->unit].next.at(last_->need) =
        agreed && now.unit != last_->unit ? std::optional<std::size_t>(now.unit) : std::nullopt;
  }
  last_ = agreed ? std::optional(now) : std::nullopt;
  const std::optional<std::size_t> next =
      agreed ? units_[now.unit].next.at(now.need) : std::nullopt;
  if (!prefetches_ || !next) {
    return;
  }
  end_prefetch();
  Prefetch prefetch{*next};
  ShardBatcher batcher =
      add_to_batch(units_[*next], units_[*next].gathered ? nullptr : &prefetch.gathered);
  for (ShardBatch& batch : batcher.all()) {
    prefetch.works.push_back(ShardWork::all_gather(*comm_, kGathering, std::move(batch)));
  }
  prefetch_ = std::move(prefetch);
}

ShardBatcher Unsharder::add_to_batch(const Unit& unit, std::vector<at::Tensor>* gathered) {
  ShardBatcher batcher;
  for (const auto& weights : unit.weights) {
    weights->add_to_batch(batcher, gathered != nullptr
                                       ? gathered->emplace_back(weights->allocate_unsharded())
                                       : at::Tensor());
  }
  return batcher;
}

void Unsharder::gather(Unit& unit, std::vector<at::Tensor>* gathered) {
  ShardBatcher batcher = add_to_batch(unit, gathered);
  comm_->run(kGathering, [&](const CallScope& scope) {
    for (const ShardBatch& batch : batcher.all()) {
      all_gather_coalesced(scope, batch);
    }
  });
  if (gathered != nullptr) {
    install(unit, *gathered);
  }
}

void Unsharder::install(Unit& unit, const std::vector<at::Tensor>& gathered) {
  for (std::size_t index = 0; index < gathered.size(); ++index) {
    unit.weights[index]->install(gathered[index]);
    if (has_streams(gathered[index].device())) {
      unit.stream = current_stream(gathered[index].device());
    }
  }
  note_transients(gathered);
  unit.gathered = true;
}

std::vector<at::Tensor> Unsharder::end_prefetch() {
  std::optional<Prefetch> prefetch = std::exchange(prefetch_, std::nullopt);
  if (!prefetch) {
    return {};
  }
  for (ShardWork& work : prefetch->works) {
    work.finish();
  }
  return std::move(prefetch->gathered);
}

void Unsharder::prepare_write(std::size_t unit) {
  const std::scoped_lock lock(mutex_);
  end_prefetch();
  end_holds([](const BackwardHold& each) { return each.lasting; });
  if (units_[unit].holds > 0) {
    throw UsageError(text("The parameters of ", units_[unit].name,
                          " are gathered, so they cannot be updated or loaded now. Leave "
                          "`gathered` first."));
  }
}

}  // namespace isograd

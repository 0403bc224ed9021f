#include "comm/communicator.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/StreamGuard.h>
#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "comm/c10d/gloo.h"
#include "comm/layered.h"
#include "comm/shm/shm.h"
#include "compat/storage.h"
#include "job/wait.h"
#include "trace/recorder.h"
#include "trace/span.h"

namespace isograd {
namespace {

/// Keeps the trace going for as long as the job.
struct Member {
  explicit Member(std::shared_ptr<void> recording) : recording(std::move(recording)) {}

  std::shared_ptr<void> recording;
  std::shared_ptr<Job> job;
};

const char* title_of(const char* purpose, CollectiveKind kind) {
  return purpose != nullptr ? purpose : name_of(kind);
}

const char* title_of(Transfer::Direction direction) {
  return direction == Transfer::Direction::Send ? "send" : "recv";
}

/// Ranks with different settings would wait for each other in different transports.
void check_settings(Job& job, const Settings& settings) {
  const std::string own =
      text("ISOGRAD_TRANSPORT=", settings.transport == TransportChoice::Gloo ? "gloo" : "auto",
           ", ISOGRAD_EXACT=", settings.exact,
           ", ISOGRAD_PEER_TIMEOUT=", Deadline(settings.peer_timeout).seconds(),
           " and ISOGRAD_CHUNK_BYTES=", settings.chunk_bytes);
  const auto all = job.exchange("settings", job.everyone(), own);
  const auto odd = std::ranges::find_if(all, [&](const auto& other) { return other != all[0]; });
  if (odd != all.end()) {
    job.fail(Fault::Mismatch, text("Settings differ between ranks: rank 0 has ", all[0], ", rank ",
                                   odd - all.begin(), " has ", *odd, ". Set the same on all."));
  }
}

}  // namespace

const GroupInfo& CallScope::info() const {
  return comm_.info();
}

PiecewiseTransport* CallScope::piecewise() const {
  return comm_.transport_->piecewise();
}

void CallScope::perform(const Operation& operation) const {
  Transport& host = *comm_.transport_;
  if (operation.device().is_cpu()) {
    operation.perform(host, info(), call(operation));
    return;
  }
  const DeviceLink& link = comm_.link_for(operation, call(operation));
  if (Transport* transport = link.transport_for(operation.signature)) {
    operation.compare(host, info(), call(operation));
    operation.perform(*transport, info(), call(operation));
    return;
  }
  StagedOperation staged(operation);
  staged.await().perform(host, info(), call(operation));
  staged.deliver();
}

std::shared_ptr<Communicator> Communicator::start_job(int rank, int size,
                                                      const RendezvousPoint& point,
                                                      const Settings& settings) {
  // Before the ranks meet, so that none can end the timeline before all have it open.
  const auto member = std::make_shared<Member>(trace::Recorder::start(settings.trace, rank, size));
  auto monitor = size == 1 ? nullptr : rendezvous(rank, size, point, Deadline(settings.timeout));
  member->job = make_process_local<Job>(rank, size, std::move(monitor), settings);
  JobContext context{settings, {member, member->job.get()}};
  check_settings(*context.job, settings);
  context.host = std::make_shared<ShmHost>(*context.job);
  return open(context, "world", context.job->everyone(), settings.timeout);
}

std::shared_ptr<Communicator> Communicator::open(const JobContext& context, std::string id,
                                                 std::vector<int> members, Milliseconds timeout) {
  const auto rank = std::ranges::find(members, context.job->rank()) - members.begin();
  GroupInfo info{context.job.get(), std::move(id), std::move(members), static_cast<int>(rank),
                 timeout};
  return {new Communicator(context, std::move(info)), [origin = Origin()](Communicator* comm) {
            if (!origin.is_this_process()) {
              return;
            }
            if (Wait::on_background_thread()) {
              // A callback has dropped the last handle, perhaps on a thread that must be joined.
              std::thread([comm] { delete comm; }).detach();
            } else {
              delete comm;
            }
          }};
}

Communicator::Communicator(JobContext context, GroupInfo info)
    : context_(std::move(context)),
      shared_info_(std::make_shared<GroupInfo>(std::move(info))),
      info_(*shared_info_),
      counters_(job(), info_.id) {
  try {
    connect();
  } catch (const std::exception& error) {
    // The other ranks may be waiting for this one.
    job().fail(Fault::Peer,
               text("Rank ", job().rank(), " could not set up a group: ", error.what()));
  }
  at_exit_.emplace([this] { drain(); });
}

void Communicator::connect() {
  const bool may_share = context_.settings.transport == TransportChoice::Automatic;
  if (const auto segment =
          may_share ? ShmSegment::connect(info_, context_.host, context_.settings.chunk_bytes)
                    : nullptr) {
    transport_ = make_shm_transport(segment);
    p2p_.emplace(context_.job, shared_info_, counters_, make_shm_p2p(segment));
  } else {
    const auto gloo = std::make_shared<GlooGroup>(info_);
    const bool exact = context_.settings.exact;
    transport_ = may_share && !exact ? make_layered_transport(shared_info_, gloo, context_.host,
                                                              context_.settings.chunk_bytes)
                                     : nullptr;
    if (!transport_) {
      transport_ = make_gloo_transport(gloo, {.keeps_rank_order = exact});
    }
    p2p_.emplace(context_.job, shared_info_, counters_, make_gloo_p2p(gloo));
  }
}

Communicator::~Communicator() {
  at_exit_.reset();
  drain();
}

void Communicator::drain() {
  std::vector<CompletionPtr> pending = p2p_->take_sends();
  pending.push_back(queue_.last_pending());
  const Deadline deadline(kDrainLimit);
  for (const CompletionPtr& completion : pending) {
    if (completion && !completion->settle(deadline)) {
      job().give_up(Fault::Peer, text("Rank ", job().rank(),
                                      " left a group with calls that the others had not made ",
                                      deadline.seconds(), " s later."));
      completion->settle();
    }
  }
}

at::Tensor Communicator::allocate(std::int64_t count, at::ScalarType dtype) const {
  check_origin(origin_);
  return transport_->allocate(count, dtype);
}

std::shared_ptr<Communicator> Communicator::split(int color, int key) {
  const at::Tensor choices = at::empty({info_.size(), 2}, at::kInt);
  run(nullptr, [&](const CallScope& scope) {
    scope.perform(Operation::barrier(CollectiveKind::SplitGroup));
    scope.perform(Operation::all_gather(info_, choices, at::tensor({color, key}, at::kInt)));
  });

  const auto choice = choices.accessor<int, 2>();
  std::vector<int> members;
  for (int rank = 0; rank < info_.size(); ++rank) {
    if (choice[rank][0] == color) {
      members.push_back(rank);
    }
  }
  std::ranges::stable_sort(members, {}, [&](int rank) { return choice[rank][1]; });
  for (int& member : members) {
    member = info_.members[member];
  }
  return open(context_, text(info_.id, "/", ++children_, ":", color), members, info_.timeout);
}

std::shared_ptr<Communicator> Communicator::duplicate() {
  run(Operation::barrier(CollectiveKind::DuplicateGroup));
  return open(context_, text(info_.id, "/", ++children_), info_.members, info_.timeout);
}

CollectiveCall Communicator::count_call(const char* purpose, const Signature& signature) {
  check_origin(origin_);
  return {signature, counters_.count_collective(title_of(purpose, signature.kind)), purpose};
}

void Communicator::execute(const CollectiveCall& call,
                           c10::function_ref<void(const CallScope&)> task) {
  job().status().check();
  try {
    task(CallScope(*this, call.number, call.purpose));
  } catch (const std::exception& error) {
    job().status().check();
    job().fail(Fault::Peer, text("Rank ", job().rank(), " failed inside a call: ", error.what()));
  }
}

void Communicator::run(const CollectiveCall& call, c10::function_ref<void(const CallScope&)> task) {
  const Span span(Activity::Call, title_of(call.purpose, call.signature.kind), call.number);
  const CallQueue::Turn turn(queue_);
  execute(call, task);
}

void Communicator::run(const Operation& operation, const char* purpose) {
  // For the library's own calls, the link is made as a part of them.
  if (purpose == nullptr && !operation.device().is_cpu()) {
    link_for(operation, purpose);
  }
  run(count_call(purpose, operation.signature),
      [&](const CallScope& scope) { scope.perform(operation); });
}

void Communicator::run(const char* purpose, c10::function_ref<void(const CallScope&)> task) {
  run(count_call(purpose), task);
}

CompletionPtr Communicator::start(Operation operation, const char* purpose) {
  check_origin(origin_);
  operation.output = alias_of(operation.output);
  operation.input = alias_of(operation.input);
  if (!operation.device().is_cpu()) {
    const DeviceLink& link = link_for(operation, purpose);
    c10::OptionalStreamGuard guard;
    if (const auto stream = link.stream()) {
      wait_stream(*stream, current_stream(link.device()), Safeguard::Input);
      record_stream(operation.input, *stream);
      record_stream(operation.output, *stream);
      guard.reset_stream(*stream);
    }
    const CollectiveCall call = count_call(purpose, operation.signature);
    return link.transport_for(operation.signature) != nullptr ? launch(operation, link, call)
                                                              : stage(operation, link, call);
  }
  const CollectiveCall call = count_call(purpose, operation.signature);
  return enqueue(call, [operation = std::move(operation)](const CallScope& scope) {
    scope.perform(operation);
  });
}

CompletionPtr Communicator::start(const char* purpose, std::function<void(const CallScope&)> task) {
  return enqueue(count_call(purpose), std::move(task));
}

CompletionPtr Communicator::enqueue(const CollectiveCall& call,
                                    std::function<void(const CallScope&)> task) {
  auto completion = std::make_shared<Completion>(
      context_.job, [info = shared_info_, call] { return info->wait_target(call); });
  // Once here, where torch's profiler listens, and once where it runs.
  const char* title = title_of(call.purpose, call.signature.kind);
  const Span start(Activity::Call, title, call.number);
  queue_.push(
      [this, call, title, task = std::move(task)] {
        const Span span(Activity::Call, title, call.number);
        execute(call, task);
      },
      completion);
  return completion;
}

const DeviceLink& Communicator::link_for(const Operation& operation, const char* purpose) {
  if (link_ == nullptr) {
    run(count_call(purpose, operation.signature),
        [&](const CallScope& scope) { link_for(operation, scope.call(operation)); });
  }
  return link_for(operation, CollectiveCall());
}

const DeviceLink& Communicator::link_for(const Operation& operation, const CollectiveCall& call) {
  if (link_ == nullptr) {
    transport_->barrier(call);
    // A device's library has an order of its own.
    owned_link_ = std::make_unique<DeviceLink>(
        info_, operation.device(),
        context_.settings.exact ? TransportChoice::Gloo : context_.settings.transport);
    link_ = owned_link_.get();
  }
  const DeviceLink& link = *link_;
  if (link.device() != operation.device()) {
    throw UsageError(text(name_of(operation.signature.kind), " got a tensor on ",
                          operation.device(), ", but this rank has used the group with ",
                          link.device(), ". A group serves the CPU and one device of each rank."));
  }
  return link;
}

CompletionPtr Communicator::launch(const Operation& operation, const DeviceLink& link,
                                   const CollectiveCall& call) {
  // The check comes first, because the launch may block if the ranks' calls differ.
  const Operation outline{.signature = operation.signature,
                          .output_counts = operation.output_counts,
                          .input_counts = operation.input_counts};
  CompletionPtr completion = enqueue(call, [this, outline](const CallScope& scope) {
    outline.compare(*transport_, info_, scope.call(outline));
  });
  try {
    execute(call, [&](const CallScope&) { operation.perform(*link.transport(), info_, call); });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the job keeps the error.
  }
  // The reducer reuses a gradient's part of a bucket once nothing holds it, whatever is recorded.
  std::vector<at::Tensor> parts{operation.input, operation.output};
  std::erase_if(parts, [](const at::Tensor& t) { return !t.defined() || !is_part(t.storage()); });
  completion->on_wait([job = context_.job, device = link.device(),
                       end = record_event(*link.stream()), parts = std::move(parts)]() mutable {
    job->status().check();
    wait_event(current_stream(device), *end, Safeguard::Result);
    parts.clear();
  });
  return completion;
}

CompletionPtr Communicator::stage(const Operation& operation, const DeviceLink& link,
                                  const CollectiveCall& call) {
  const auto staged = std::make_shared<StagedOperation>(operation);
  CompletionPtr completion =
      enqueue(call, [staged, stream = link.stream()](const CallScope& scope) {
        scope.perform(staged->await());
        if (stream) {
          const c10::StreamGuard guard(*stream);
          staged->deliver();
        }
      });
  completion->on_wait([staged] { staged->deliver(); });
  return completion;
}

int Communicator::run_transfer(Transfer::Direction direction, const at::Tensor& tensor, int peer,
                               int tag) {
  check_origin(origin_);
  const Span span(Activity::Call, title_of(direction), peer);
  return p2p_->run(direction, tensor, peer, tag);
}

CompletionPtr Communicator::start_transfer(Transfer::Direction direction, const at::Tensor& tensor,
                                           int peer, int tag) {
  check_origin(origin_);
  const Span span(Activity::Call, title_of(direction), peer);
  return p2p_->start(direction, tensor, peer, tag);
}

}  // namespace isograd

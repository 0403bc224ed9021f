#include "comm/channel.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/StreamGuard.h>
#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "comm/c10d/gloo.h"
#include "comm/layered.h"
#include "comm/shm/shm.h"
#include "device/storage.h"
#include "job/wait.h"
#include "trace/recorder.h"
#include "trace/span.h"

namespace isograd {
namespace {

/// Keeps the trace going for as long as the job.
struct Member {
  explicit Member(std::shared_ptr<void> enlistment) : enlistment(std::move(enlistment)) {}

  std::shared_ptr<void> enlistment;
  std::shared_ptr<Job> job;
};

const char* title_of(const char* purpose, Kind kind) {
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

const Team& Session::team() const {
  return channel_.team();
}

PiecewiseTransport* Session::piecewise() const {
  return channel_.transport_->piecewise();
}

void Session::perform(const Operation& operation) const {
  Transport& host = *channel_.transport_;
  if (operation.device().is_cpu()) {
    operation.perform(host, team(), call(operation));
    return;
  }
  const DeviceLink& link = channel_.link_for(operation, call(operation));
  if (Transport* communicator = link.communicator_for(operation.signature)) {
    operation.compare(host, team(), call(operation));
    operation.perform(*communicator, team(), call(operation));
    return;
  }
  StagedOperation staged(operation);
  staged.await().perform(host, team(), call(operation));
  staged.deliver();
}

std::shared_ptr<Channel> Channel::start_job(int rank, int size, const MeetingPoint& point,
                                            const Settings& settings) {
  // Before the ranks meet, so that none can end the timeline before all have it open.
  const auto member = std::make_shared<Member>(trace::Recorder::enlist(settings.trace, rank, size));
  auto monitor = size == 1 ? nullptr : rendezvous(rank, size, point, Deadline(settings.timeout));
  member->job = make_process_local<Job>(rank, size, std::move(monitor), settings);
  Fabric fabric{settings, {member, member->job.get()}};
  check_settings(*fabric.job, settings);
  fabric.host = std::make_shared<Host>(*fabric.job);
  return open(fabric, "world", fabric.job->everyone(), settings.timeout);
}

std::shared_ptr<Channel> Channel::open(const Fabric& fabric, std::string id,
                                       std::vector<int> members, Milliseconds timeout) {
  const auto rank = std::ranges::find(members, fabric.job->rank()) - members.begin();
  Team team{fabric.job.get(), std::move(id), std::move(members), static_cast<int>(rank), timeout};
  return {new Channel(fabric, std::move(team)), [origin = Origin()](Channel* channel) {
            if (!origin.is_this_process()) {
              return;
            }
            if (Wait::on_background_thread()) {
              // A callback has dropped the last handle, perhaps on a thread that must be joined.
              std::thread([channel] { delete channel; }).detach();
            } else {
              delete channel;
            }
          }};
}

Channel::Channel(Fabric fabric, Team team)
    : fabric_(std::move(fabric)),
      shared_team_(std::make_shared<Team>(std::move(team))),
      team_(*shared_team_),
      ledger_(job(), team_.id) {
  try {
    connect();
  } catch (const std::exception& error) {
    // The other ranks may be waiting for this one.
    job().fail(Fault::Peer,
               text("Rank ", job().rank(), " could not set up a group: ", error.what()));
  }
  at_exit_.emplace([this] { drain(); });
}

void Channel::connect() {
  const bool may_share = fabric_.settings.transport == TransportChoice::Automatic;
  if (const auto board =
          may_share ? Board::connect(team_, fabric_.host, fabric_.settings.chunk_bytes) : nullptr) {
    transport_ = make_shm_transport(board);
    courier_.emplace(fabric_.job, shared_team_, ledger_, make_shm_mailbox(board));
  } else {
    const auto gloo = std::make_shared<GlooGroup>(team_);
    const bool exact = fabric_.settings.exact;
    transport_ = may_share && !exact ? make_layered_transport(shared_team_, gloo, fabric_.host,
                                                              fabric_.settings.chunk_bytes)
                                     : nullptr;
    if (!transport_) {
      transport_ = make_gloo_transport(gloo, {.keeps_rank_order = exact});
    }
    courier_.emplace(fabric_.job, shared_team_, ledger_, make_gloo_mailbox(gloo));
  }
}

Channel::~Channel() {
  at_exit_.reset();
  drain();
}

void Channel::drain() {
  std::vector<CompletionPtr> pending = courier_->take_sends();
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

at::Tensor Channel::allocate(std::int64_t count, at::ScalarType dtype) const {
  check_origin(origin_);
  return transport_->allocate(count, dtype);
}

std::shared_ptr<Channel> Channel::split(int color, int key) {
  const at::Tensor choices = at::empty({team_.size(), 2}, at::kInt);
  run(nullptr, [&](const Session& session) {
    session.perform(Operation::barrier(Kind::Split));
    session.perform(Operation::all_gather(team_, choices, at::tensor({color, key}, at::kInt)));
  });

  const auto choice = choices.accessor<int, 2>();
  std::vector<int> members;
  for (int rank = 0; rank < team_.size(); ++rank) {
    if (choice[rank][0] == color) {
      members.push_back(rank);
    }
  }
  std::ranges::stable_sort(members, {}, [&](int rank) { return choice[rank][1]; });
  for (int& member : members) {
    member = team_.members[member];
  }
  return open(fabric_, text(team_.id, "/", ++children_, ":", color), members, team_.timeout);
}

std::shared_ptr<Channel> Channel::duplicate() {
  run(Operation::barrier(Kind::Wrap));
  return open(fabric_, text(team_.id, "/", ++children_), team_.members, team_.timeout);
}

Call Channel::count_call(const char* purpose, const Signature& signature) {
  check_origin(origin_);
  return {signature, ledger_.count_collective(title_of(purpose, signature.kind)), purpose};
}

void Channel::execute(const Call& call, c10::function_ref<void(const Session&)> task) {
  job().status().check();
  try {
    task(Session(*this, call.number, call.purpose));
  } catch (const std::exception& error) {
    job().status().check();
    job().fail(Fault::Peer, text("Rank ", job().rank(), " failed inside a call: ", error.what()));
  }
}

void Channel::run(const Call& call, c10::function_ref<void(const Session&)> task) {
  const Span span(Activity::Call, title_of(call.purpose, call.signature.kind), call.number);
  const CallQueue::Turn turn(queue_);
  execute(call, task);
}

void Channel::run(const Operation& operation, const char* purpose) {
  // For the library's own calls, the link is made as a part of them.
  if (purpose == nullptr && !operation.device().is_cpu()) {
    link_for(operation, purpose);
  }
  run(count_call(purpose, operation.signature),
      [&](const Session& session) { session.perform(operation); });
}

void Channel::run(const char* purpose, c10::function_ref<void(const Session&)> task) {
  run(count_call(purpose), task);
}

CompletionPtr Channel::start(Operation operation, const char* purpose) {
  check_origin(origin_);
  operation.output = alias_of(operation.output);
  operation.input = alias_of(operation.input);
  if (!operation.device().is_cpu()) {
    const DeviceLink& link = link_for(operation, purpose);
    c10::OptionalStreamGuard guard;
    if (const auto stream = link.stream()) {
      follow(*stream, current_stream(link.device()), Safeguard::Input);
      record_use(operation.input, *stream);
      record_use(operation.output, *stream);
      guard.reset_stream(*stream);
    }
    const Call call = count_call(purpose, operation.signature);
    return link.communicator_for(operation.signature) != nullptr ? launch(operation, link, call)
                                                                 : stage(operation, link, call);
  }
  const Call call = count_call(purpose, operation.signature);
  return enqueue(call, [operation = std::move(operation)](const Session& session) {
    session.perform(operation);
  });
}

CompletionPtr Channel::start(const char* purpose, std::function<void(const Session&)> task) {
  return enqueue(count_call(purpose), std::move(task));
}

CompletionPtr Channel::enqueue(const Call& call, std::function<void(const Session&)> task) {
  auto completion = std::make_shared<Completion>(
      fabric_.job, [team = shared_team_, call] { return team->need(call); });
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

const DeviceLink& Channel::link_for(const Operation& operation, const char* purpose) {
  if (link_ == nullptr) {
    run(count_call(purpose, operation.signature),
        [&](const Session& session) { link_for(operation, session.call(operation)); });
  }
  return link_for(operation, Call());
}

const DeviceLink& Channel::link_for(const Operation& operation, const Call& call) {
  if (link_ == nullptr) {
    transport_->barrier(call);
    // A device's library has an order of its own.
    owned_link_ = std::make_unique<DeviceLink>(
        team_, operation.device(),
        fabric_.settings.exact ? TransportChoice::Gloo : fabric_.settings.transport);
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

CompletionPtr Channel::launch(const Operation& operation, const DeviceLink& link,
                              const Call& call) {
  // The check comes first, because the launch may block if the ranks' calls differ.
  const Operation outline{.signature = operation.signature,
                          .output_counts = operation.output_counts,
                          .input_counts = operation.input_counts};
  CompletionPtr completion = enqueue(call, [this, outline](const Session& session) {
    outline.compare(*transport_, team_, session.call(outline));
  });
  try {
    execute(call, [&](const Session&) { operation.perform(*link.communicator(), team_, call); });
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the job keeps the error.
  }
  // The reducer reuses a gradient's part of a bucket once nothing holds it, whatever is recorded.
  std::vector<at::Tensor> parts{operation.input, operation.output};
  std::erase_if(parts, [](const at::Tensor& t) { return !t.defined() || !is_part(t.storage()); });
  completion->on_wait([job = fabric_.job, device = link.device(), end = mark(*link.stream()),
                       parts = std::move(parts)]() mutable {
    job->status().check();
    follow(current_stream(device), *end, Safeguard::Result);
    parts.clear();
  });
  return completion;
}

CompletionPtr Channel::stage(const Operation& operation, const DeviceLink& link, const Call& call) {
  const auto staged = std::make_shared<StagedOperation>(operation);
  CompletionPtr completion =
      enqueue(call, [staged, stream = link.stream()](const Session& session) {
        session.perform(staged->await());
        if (stream) {
          const c10::StreamGuard guard(*stream);
          staged->deliver();
        }
      });
  completion->on_wait([staged] { staged->deliver(); });
  return completion;
}

int Channel::run_transfer(Transfer::Direction direction, const at::Tensor& tensor, int peer,
                          int tag) {
  check_origin(origin_);
  const Span span(Activity::Call, title_of(direction), peer);
  return courier_->run(direction, tensor, peer, tag);
}

CompletionPtr Channel::start_transfer(Transfer::Direction direction, const at::Tensor& tensor,
                                      int peer, int tag) {
  check_origin(origin_);
  const Span span(Activity::Call, title_of(direction), peer);
  return courier_->start(direction, tensor, peer, tag);
}

}  // namespace isograd

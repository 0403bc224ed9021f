#include "comm/channel.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <isograd/error.h>

#include <algorithm>

#include "base/text.h"
#include "comm/c10d/gloo.h"
#include "comm/shm/shm.h"
#include "job/wait.h"

namespace isograd {
namespace {

/// How long a channel that is being closed waits for its pending calls.
constexpr Milliseconds kDrainLimit{30000};

/// Ranks with different settings would wait for each other in different transports.
void check_settings(Job& job, const Settings& settings) {
  const std::string own =
      text("ISOGRAD_TRANSPORT=", settings.transport == TransportChoice::Gloo ? "gloo" : "auto",
           " and ISOGRAD_CHUNK_BYTES=", settings.chunk_bytes);
  const auto all = job.exchange("settings", job.everyone(), own);
  const auto odd = std::ranges::find_if(all, [&](const auto& other) { return other != all[0]; });
  if (odd != all.end()) {
    job.fail(Fault::Mismatch, text("Settings differ between ranks: rank 0 has ", all[0], ", rank ",
                                   odd - all.begin(), " has ", *odd, ". Set the same on all."));
  }
}

}  // namespace

void Session::perform(const Operation& operation) const {
  operation.perform(transport_, team_, {operation.signature, number_, purpose_});
}

std::shared_ptr<Channel> Channel::start_job(int rank, int size, const MeetingPoint& point,
                                            const Settings& settings) {
  auto monitor = size == 1 ? nullptr : rendezvous(rank, size, point, Deadline(settings.timeout));
  Fabric fabric{settings,
                make_process_local<Job>(rank, size, std::move(monitor), settings.timeout)};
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
      ledger_(job(), team_.id),
      traffic_(std::make_shared<std::vector<Traffic>>(team_.size())) {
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
    mailbox_ = make_shm_mailbox(board);
  } else {
    const auto gloo = std::make_shared<GlooGroup>(team_);
    transport_ = make_gloo_transport(gloo);
    mailbox_ = make_gloo_mailbox(gloo);
  }
}

Channel::~Channel() {
  at_exit_.reset();
  drain();
}

void Channel::drain() {
  std::vector<CompletionPtr> pending;
  {
    const std::scoped_lock lock(sends_mutex_);
    pending.swap(sends_);
  }
  pending.push_back(queue_.last_pending());
  const Deadline deadline(kDrainLimit);
  for (const CompletionPtr& completion : pending) {
    if (completion && !completion->settle(deadline)) {
      try {
        job().fail(Fault::Peer, text("Rank ", job().rank(),
                                     " left a group with calls that the "
                                     "others had not made ",
                                     deadline.seconds(), " s later."));
      } catch (const Error&) {
        completion->settle();
      }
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

std::uint64_t Channel::count_call() {
  check_origin(origin_);
  return ledger_.count_collective();
}

void Channel::execute(std::uint64_t number, const char* purpose,
                      c10::function_ref<void(const Session&)> task) {
  job().status().check();
  try {
    task(Session(*transport_, team_, number, purpose));
  } catch (const std::exception& error) {
    job().status().check();
    job().fail(Fault::Peer, text("Rank ", job().rank(), " failed inside a call: ", error.what()));
  }
}

void Channel::run(const Operation& operation) {
  run(nullptr, [&](const Session& session) { session.perform(operation); });
}

void Channel::run(const char* purpose, c10::function_ref<void(const Session&)> task) {
  const std::uint64_t number = count_call();
  const CallQueue::Turn turn(queue_);
  execute(number, purpose, task);
}

CompletionPtr Channel::start(Operation operation) {
  operation.output = alias_of(operation.output);
  operation.input = alias_of(operation.input);
  const Call call{.signature = operation.signature};
  return enqueue(call, [operation = std::move(operation)](const Session& session) {
    session.perform(operation);
  });
}

CompletionPtr Channel::start(const char* purpose, std::function<void(const Session&)> task) {
  return enqueue({.purpose = purpose}, std::move(task));
}

CompletionPtr Channel::enqueue(Call call, std::function<void(const Session&)> task) {
  call.number = count_call();
  auto completion = std::make_shared<Completion>(
      fabric_.job, [team = shared_team_, call] { return team->need(call); });
  queue_.push([this, call, task = std::move(task)] { execute(call.number, call.purpose, task); },
              completion);
  return completion;
}

Transfer Channel::prepare(Transfer::Direction direction, const at::Tensor& tensor, int peer,
                          int tag, CompletionPtr& completion) {
  check_origin(origin_);
  const bool sending = direction == Transfer::Direction::Send;
  const char* call = sending ? "send" : "recv";
  (sending ? check_readable : check_writable)(call, tensor);
  if (sending || peer != kAnyRank) {
    check_rank(call, team_, peer);
  }
  if (peer == team_.rank || team_.size() == 1) {
    throw UsageError(text(call, " needs another rank than its own, rank ", team_.rank, "."));
  }
  if (tag < 0 || tag >= kTagLimit) {
    throw UsageError(
        text(call, " got the tag ", tag, ", but tags run from 0 to ", kTagLimit - 1, "."));
  }

  Transfer transfer{.direction = direction, .peer = peer, .tag = tag};
  completion = std::make_shared<Completion>(fabric_.job, need_of(transfer));
  const at::Tensor own = alias_of(tensor);
  transfer.data = plain(own);
  if (sending) {
    ledger_.count_send(team_.members[peer]);
    transfer.finish = [completion, traffic = traffic_](int other, const std::exception_ptr& error) {
      ++(*traffic)[other].sent;
      completion->finish(error, other);
    };
    return transfer;
  }
  ledger_.count_receive(transfer.peers(team_));
  transfer.finish = [completion, own, data = transfer.data, traffic = traffic_](
                        int other, const std::exception_ptr& error) {
    if (!error) {
      if (!data.is_same(own)) {
        // A new alias, since `own` may have been made in inference mode and this thread is not in
        // it.
        alias_of(own).copy_(data);
      }
      ++(*traffic)[other].received;
    }
    completion->finish(error, other);
  };
  return transfer;
}

std::function<Need()> Channel::need_of(const Transfer& transfer) const {
  const bool sending = transfer.direction == Transfer::Direction::Send;
  // The other rank must start one more call than those that have been matched. Zero needs nothing.
  std::uint64_t count = 0;
  if (sending && !mailbox_->buffers()) {
    count = (*traffic_)[transfer.peer].sent + 1;
  } else if (!sending && transfer.peer != kAnyRank) {
    count = (*traffic_)[transfer.peer].received + 1;
  }
  return [team = shared_team_, transfer, sending, count] {
    const std::span<const int> peers = transfer.peers(*team);
    return Need{.call = transfer.name(*team),
                .channel = team->id,
                .ranks = {peers.begin(), peers.end()},
                .counted = sending ? Counted::Receives : Counted::Sends,
                .count = count};
  };
}

int Channel::run_transfer(Transfer::Direction direction, const at::Tensor& tensor, int peer,
                          int tag) {
  CompletionPtr completion;
  Transfer transfer = prepare(direction, tensor, peer, tag, completion);
  {
    Wait wait(job(), team_.timeout, [&] { return completion->need(); });
    mailbox_->drive(std::move(transfer), [&] { wait.watch(); });
  }
  completion->wait();
  return completion->peer();
}

CompletionPtr Channel::start_transfer(Transfer::Direction direction, const at::Tensor& tensor,
                                      int peer, int tag) {
  CompletionPtr completion;
  mailbox_->start(prepare(direction, tensor, peer, tag, completion));
  if (direction == Transfer::Direction::Send && !completion->done()) {
    const std::scoped_lock lock(sends_mutex_);
    std::erase_if(sends_, [](const CompletionPtr& send) { return send->done(); });
    sends_.push_back(completion);
  }
  return completion;
}

}  // namespace isograd

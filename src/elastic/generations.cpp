// The step from one generation to the next. generations_start.cpp has the way into the first.

#include "elastic/generations.h"

#include <isograd/error.h>

#include <algorithm>

#include "base/interrupt.h"
#include "base/text.h"
#include "comm/c10d/library.h"
#include "comm/communicator.h"
#include "comm/start_job.h"
#include "job/wait.h"

namespace isograd::elastic {
namespace {

constexpr Milliseconds kGoodbyeLimit{1000};
constexpr Milliseconds kAttachPoll{1};
/// How often the same members try to connect before they give up.
constexpr int kMostAttempts = 3;
constexpr const char* kChanged =
    "The job's ranks have changed, or one of its calls has failed. The ElasticTrainer recovers in "
    "its next call.";

int rank_in(const View& view, ProcessId process) {
  return static_cast<int>(std::distance(view.members.begin(), view.members.find(process)));
}

const char* fate_of(Presence how) {
  return how == Presence::Left ? "left" : how == Presence::Died ? "died" : "was frozen or cut off";
}

}  // namespace

Generations::~Generations() {
  node_.reset();
}

std::vector<Member> Generations::members() const {
  std::vector<Member> members;
  members.reserve(view_.members.size());
  for (const auto& [id, member] : view_.members) {
    members.push_back(member);
  }
  return members;
}

bool Generations::is_current() const {
  return comm_ && !comm_->job().status().failed() && node_->read([&](const Node::State& state) {
    return state.digest == digest_ && !state.ending;
  });
}

bool Generations::has_waiting_joiner() const {
  return node_->read([](const Node::State& state) { return state.has_waiting_joiner; });
}

void Generations::await_change() const {
  node_->await(kNewsDelay, [&](const Node::State& state) { return state.digest != digest_; });
}

bool Generations::has_dropped_any() const {
  return std::ranges::any_of(view_.lost,
                             [](const auto& each) { return each.second == Presence::Silent; });
}

void Generations::set_busy(bool is_busy) {
  const std::scoped_lock lock(mutex_);
  is_busy_ = is_busy;
}

void Generations::on_change(const Node::State& state) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, member] : state.view.members) {
    launch_ids_.emplace(id, member.launch_id);
  }
  if (state.digest == digest_ && !state.ending) {
    return;
  }
  // A process that the job has dropped must not finish a save either.
  const bool is_out = state.ending && state.ending != Membership::Ending::Left;
  if (const std::shared_ptr<Monitor> monitor = monitor_.lock(); monitor && (is_busy_ || is_out)) {
    monitor->start_failing({Fault::Peer, kChanged});
  }
}

void Generations::end() {
  if (const std::shared_ptr<Communicator> comm = std::exchange(comm_, nullptr)) {
    comm->job().give_up(Fault::Peer, kChanged);
    // The program may still have a handle to it.
    comm->job().leave();
  }
}

Node::State Generations::await_view(std::int64_t calls, const Deadline& deadline) {
  const auto is_decided = [&](const Node::State& state) {
    return state.ending || state.view.finished_calls >= calls ||
           !state.view.failure.message.empty() || (state.is_installed && state.digest != digest_);
  };
  node_->renew(digest_);
  while (true) {
    Node::State state = node_->await(Wait::kPoll, is_decided);
    if (!state.view.failure.message.empty()) {
      Status ended(1);
      ended.record(state.view.failure);
      ended.raise();
    }
    if (state.ending == Membership::Ending::Dropped) {
      throw PeerError(
          "The job has dropped this process, because it was frozen or cut off for longer than "
          "ISOGRAD_PEER_TIMEOUT. Start it again to join.");
    }
    if (state.ending && state.view.finished_calls < calls) {
      throw PeerError(text(
          "This process has stopped, because too few ranks are left on its side to be sure that no "
          "others go on: ",
          describe_changes(state.view), ". Check the network, or raise ISOGRAD_PEER_TIMEOUT."));
    }
    if (is_decided(state)) {
      return state;
    }
    if (deadline.passed()) {
      throw TimeoutError(text("After ", deadline.seconds(),
                              " s, the ranks had not agreed on who is left. Check the network."));
    }
    check_interrupt();
  }
}

bool Generations::advance(std::int64_t calls) {
  end();
  const int earlier = interruptions();
  for (int attempts = 1;; ++attempts) {
    const Deadline deadline(settings_.timeout);
    const Node::State state = await_view(calls, deadline);
    if (state.view.finished_calls >= calls) {
      return false;
    }
    const auto size = static_cast<int>(state.view.members.size());
    if (size < settings_.min_ranks) {
      throw PeerError(text("Only ", size, " of the ", settings_.min_ranks,
                           " ranks that --min-ranks or ISOGRAD_MIN_RANKS asks for ",
                           size == 1 ? "is" : "are", " left: ", describe_changes(state.view), "."));
    }
    attempts = state.view.lost.size() == view_.lost.size() ? attempts : 1;
    {
      const std::scoped_lock lock(mutex_);
      view_ = state.view;
      digest_ = state.digest;
    }
    const int rank = rank_in(view_, node_->id());
    try {
      comm_ = start_job(rank, size, [&] { return meet(state, rank, deadline); }, settings_);
      return true;
    } catch (const PeerError&) {
      if (interruptions() != earlier || attempts > kMostAttempts) {
        throw;
      }
    }
  }
}

std::shared_ptr<Monitor> Generations::meet(const Node::State& state, int rank,
                                           const Deadline& deadline) {
  const auto monitor =
      std::make_shared<Monitor>(rank, static_cast<int>(state.view.members.size()),
                                text(state.token, state.digest), node_->self().endpoint.address);
  {
    const std::scoped_lock lock(mutex_);
    monitor_ = monitor;
  }
  const auto await = [&](const std::function<bool(const Node::State&)>& holds) {
    for (bool is_met = false; !is_met;) {
      const Node::State now = node_->await(kAttachPoll, holds);
      if (now.digest != state.digest || now.ending) {
        throw PeerError(kChanged);
      }
      is_met = holds(now);
      if (!is_met && deadline.passed()) {
        throw TimeoutError(text("After ", deadline.seconds(),
                                " s, some ranks had not come to the job's recovery. If a rank may "
                                "take that long between two steps, raise ISOGRAD_TIMEOUT."));
      }
      check_interrupt();
    }
  };
  if (rank == 0) {
    node_->offer_port(state.digest, monitor->endpoint().port);
    await([&](const Node::State&) { return monitor->unattached().empty(); });
    return monitor;
  }
  Endpoint first = state.view.members.begin()->second.endpoint;
  await([&](const Node::State& now) { return (first.port = now.port) != 0; });
  std::future<bool> answer = monitor->attach(first);
  await([&](const Node::State&) {
    return answer.wait_for(Milliseconds::zero()) == std::future_status::ready;
  });
  if (!answer.get()) {
    throw PeerError(text("Rank ", rank, " could not reach rank 0 at ", first.address, " port ",
                         first.port, "."));
  }
  return monitor;
}

std::string Generations::describe_changes() const {
  return describe_changes(view_);
}

std::string Generations::describe_changes(const View& now) const {
  std::string changes;
  const auto add = [&](const auto&... parts) {
    changes += text(changes.empty() ? "" : ", ", parts...);
  };
  for (const auto& [id, member] : announced_.members) {
    if (const auto lost = now.lost.find(id); lost != now.lost.end()) {
      add("rank ", rank_in(announced_, id), " (", member.name, ") ", fate_of(lost->second));
    }
  }
  for (const auto& [id, member] : now.members) {
    if (!announced_.members.contains(id)) {
      add(member.name, " joined as rank ", rank_in(now, id));
    }
  }
  return changes;
}

void Generations::announce() {
  const std::vector<Member> all = members();
  const int rank = comm_->info().rank;
  const auto first_on_host =
      std::ranges::find(all, all[rank].host_identity, &Member::host_identity);
  const Notice notice{node_->read([](const Node::State& state) { return state.job; }),
                      view_.members.size() + view_.lost.size(), all};
  {
    const std::scoped_lock lock(mutex_);
    announced_ = view_;
    for (const auto& [id, how] : rank == 0 ? view_.lost : decltype(view_.lost)()) {
      if (const auto known = launch_ids_.extract(id)) {
        untold_[how == Presence::Silent ? LaunchEvent::FellSilent : LaunchEvent::Went].push_back(
            known.mapped());
      }
    }
    beacon_->publish({notice.encode(), rank == 0, first_on_host - all.begin() == rank});
  }
  std::erase_if(untold_, [&](const auto& news) {
    return tell_launcher(placement_, news.first, news.second);
  });
  destroy_abandoned();
}

void Generations::go_on() {
  if (const std::size_t departures = view_.departures();
      std::exchange(outlived_departures_, departures) != departures) {
    beacon_->resume(departures);
    node_->go_on(departures);
  }
}

void Generations::leave(std::int64_t finished_calls) {
  if (!node_) {
    return;
  }
  set_busy(false);
  node_->leave(finished_calls, failure_);
  const Node::State last = node_->await(
      kGoodbyeLimit, [](const Node::State& state) { return state.ending.has_value(); });
  // The next job's ranks start once the node's links close, so the address must be free by then.
  std::unique_ptr<Beacon> beacon;
  {
    const std::scoped_lock lock(mutex_);
    beacon = std::move(beacon_);
  }
  beacon.reset();
  if (const RendezvousPoint point = rendezvous_point(placement_);
      last.has_left_last && point.clean_up) {
    point.clean_up();
  }
  node_.reset();
  comm_.reset();
}

}  // namespace isograd::elastic

#include "elastic/membership.h"

#include <algorithm>
#include <tuple>

#include "base/hash.h"
#include "job/heartbeat.h"

namespace isograd::elastic {
namespace {

/// At least two whole periods pass, in which this process reads what its neighbours have sent.
constexpr int kTicksToFence = 3;

std::set<ProcessId> ids_of(const View& view) {
  std::set<ProcessId> ids;
  for (const auto& [id, member] : view.members) {
    ids.insert(id);
  }
  return ids;
}

}  // namespace

std::uint64_t View::digest() const {
  std::vector<std::uint64_t> words{members.size(), lost.size(),
                                   static_cast<std::uint64_t>(renewals)};
  for (const auto& [id, member] : members) {
    words.push_back(id);
  }
  for (const auto& [id, how] : lost) {
    words.push_back(id);
  }
  words.insert(words.end(), fenced.begin(), fenced.end());
  return hash_of_bytes(words.data(), words.size() * sizeof(std::uint64_t));
}

std::size_t View::departures() const {
  return std::ranges::count_if(lost,
                               [](const auto& each) { return each.second == Presence::Left; });
}

Membership::Membership(ProcessId self, const View& first, Start start, Milliseconds limit,
                       Milliseconds now)
    : self_(self),
      host_(first.members.at(self).host_identity),
      limit_(limit),
      period_(Heartbeat(limit).period()),
      is_veteran_(start == Start::Founder) {
  merge(first);
  if (is_veteran_) {
    electorates_.insert(ids_of(view_));
  }
  advance(now);
}

void Membership::tick(Milliseconds now) {
  if (ending_) {
    return;
  }
  for (auto& [id, peer] : peers_) {
    ++peer.silent_ticks;
    if (is_lost(self_)) {
      continue;
    }
    if (!is_lost(id) && has_timed_out(peer)) {
      lose(id, Presence::Silent);
    } else if (is_lost(id) && ++peer.ticks_since_loss >= kTicksToFence && is_neighbour(peer)) {
      view_.fenced.insert(id);
    }
  }
  advance(now);
  if (outbox_.empty()) {
    send_to_all(now);
  }
}

void Membership::receive(const Gossip& gossip, Milliseconds now) {
  if (ending_) {
    return;
  }
  const bool accuses = gossip.view && gossip.view->lost.contains(self_);
  if (is_lost(self_)) {
    const bool has_left_too = gossip.view && gossip.view->lost.contains(gossip.from);
    if (accuses || has_left_too) {
      is_outlived_ = is_outlived_ || !has_left_too;
      peers_.erase(gossip.from);
      advance(now);
    }
    return;
  }
  if (accuses && heeds_accusation_by(gossip.from)) {
    ending_ = Ending::Dropped;
    return;
  }
  // A joiner is heard only once a member has brought the news of it.
  if (!view_.members.contains(gossip.from)) {
    return;
  }
  Peer& peer = peers_.at(gossip.from);
  const bool is_first = !peer.last;
  peer.silent_ticks = 0;
  peer.last = gossip;
  peer.last->view.reset();
  if (is_first) {
    send(gossip.from, peer, now);  // For the echo.
  }
  if (gossip.view) {
    merge(*gossip.view);
  }
  advance(now);
}

void Membership::found_dead(ProcessId peer, Milliseconds now) {
  const auto found = peers_.find(peer);
  if (ending_ || found == peers_.end()) {
    return;
  }
  if (is_lost(self_)) {
    peers_.erase(found);
  } else {
    found->second.is_gone = true;
    lose(peer, Presence::Died);
    if (const std::optional<Gossip>& last = found->second.last;
        last && last->echo && now - *last->echo < limit_) {
      view_.fenced.insert(peer);
    }
  }
  advance(now);
}

void Membership::repeat_to(ProcessId peer, Milliseconds now) {
  if (const auto found = peers_.find(peer);
      !ending_ && found != peers_.end() && !found->second.is_gone) {
    send(peer, found->second, now);
  }
}

void Membership::admit(ProcessId joiner, const Member& member, Milliseconds now) {
  if (!ending_ && !is_lost(self_)) {
    merge({.members = {{joiner, member}}});
    advance(now);
  }
}

void Membership::renew(std::uint64_t digest, Milliseconds now) {
  if (!ending_ && digest == digest_) {
    ++view_.renewals;
    advance(now);
  }
}

void Membership::offer_port(std::uint64_t digest, std::uint16_t port, Milliseconds now) {
  if (!ending_ && digest == digest_) {
    port_ = port;
    send_to_all(now);
  }
}

void Membership::leave(std::int64_t finished_calls, const Failure& failure, Milliseconds now) {
  if (ending_ || is_lost(self_)) {
    return;
  }
  std::erase_if(peers_, [&](const auto& peer) { return is_lost(peer.first); });
  merge({.lost = {{self_, Presence::Left}},
         .fenced = {self_},
         .finished_calls = finished_calls,
         .failure = failure});
  advance(now);
}

const Endpoint* Membership::endpoint_of(ProcessId peer) const {
  const auto found = peers_.find(peer);
  return found != peers_.end() ? &found->second.member.endpoint : nullptr;
}

std::uint16_t Membership::port() const {
  const auto first =
      view_.members.empty() ? peers_.end() : peers_.find(view_.members.begin()->first);
  if (first == peers_.end()) {
    return port_;
  }
  const std::optional<Gossip>& last = first->second.last;
  return last && last->digest == digest_ ? last->port : 0;
}

void Membership::merge(const View& other) {
  for (const auto& [id, how] : other.lost) {
    lose(id, how);
  }
  for (const auto& [id, member] : other.members) {
    if (!is_lost(id) && view_.members.emplace(id, member).second && id != self_) {
      peers_[id].member = member;
    }
  }
  view_.fenced.insert(other.fenced.begin(), other.fenced.end());
  view_.renewals = std::max(view_.renewals, other.renewals);
  view_.finished_calls = std::max(view_.finished_calls, other.finished_calls);
  if (view_.failure.message.empty()) {
    view_.failure = other.failure;
  }
}

void Membership::lose(ProcessId peer, Presence how) {
  view_.members.erase(peer);
  view_.lost.emplace(peer, how);
}

bool Membership::is_neighbour(const Peer& peer) const {
  return peer.member.host_identity == host_;
}

bool Membership::has_timed_out(const Peer& peer) const {
  // The first tick may come just after a message, so it adds no silence.
  return (peer.silent_ticks - 1) * period_ >= limit_;
}

bool Membership::has_quorum() const {
  return std::ranges::all_of(electorates_, [&](const Voters& voters) {
    int lead = 0;
    std::optional<bool> has_oldest;
    for (const ProcessId voter : voters) {
      if (!view_.fenced.contains(voter)) {
        lead += is_lost(voter) ? -1 : 1;
        has_oldest = has_oldest.value_or(!is_lost(voter));
      }
    }
    return lead > 0 || (lead == 0 && has_oldest == true);
  });
}

// The other side of a partition accuses this one too, and may be heard when the network is back.
bool Membership::heeds_accusation_by(ProcessId peer) const {
  const auto found = peers_.find(peer);
  return view_.members.contains(peer) || (found != peers_.end() && is_neighbour(found->second)) ||
         (is_lost(peer) && !has_quorum());
}

void Membership::advance(Milliseconds now) {
  const auto before = std::tuple(digest_, is_settled_, is_ready_);
  if (const std::uint64_t digest = view_.digest(); std::exchange(digest_, digest) != digest) {
    port_ = 0;
  }
  if (is_lost(self_)) {
    is_settled_ = is_ready_ = false;
    ending_ = peers_.empty() ? std::optional(Ending::Left) : std::nullopt;
  } else {
    forget_settled(now);
    decide();
  }
  if (before != std::tuple(digest_, is_settled_, is_ready_)) {
    send_to_all(now);
  }
}

void Membership::forget_settled(Milliseconds now) {
  std::erase_if(peers_, [&](const auto& entry) {
    const auto& [id, peer] = entry;
    const bool is_settled = view_.fenced.contains(id) || (is_lost(id) && !is_neighbour(peer) &&
                                                          (peer.is_gone || has_timed_out(peer)));
    if (is_settled && !peer.is_gone) {
      send(id, peer, now);
    }
    return is_settled;
  });
  is_settled_ = peers_.size() + 1 == view_.members.size();
}

void Membership::decide() {
  is_ready_ = is_settled_ && has_quorum();
  if (is_ready_) {
    electorates_.insert(ids_of(view_));
  }
  bool all_settled = is_settled_;
  bool all_ready = is_ready_;
  bool has_veteran = is_veteran_;
  for (const auto& [id, peer] : peers_) {
    const bool agrees = peer.last && peer.last->digest == digest_;
    all_settled = all_settled && agrees && peer.last->is_settled;
    all_ready = all_ready && agrees && peer.last->is_ready;
    has_veteran = has_veteran || (agrees && peer.last->is_veteran);
  }
  if (all_ready && has_veteran) {
    installed_ = digest_;
    is_veteran_ = true;
    electorates_ = {ids_of(view_)};
  } else if (all_settled && !(is_ready_ && has_veteran)) {
    ending_ = Ending::NoQuorum;
  }
}

void Membership::send(ProcessId to, const Peer& peer, Milliseconds now) {
  const bool has_view = !is_lost(to) && peer.last && peer.last->digest == digest_;
  outbox_.emplace_back(to, Gossip{.from = self_,
                                  .digest = digest_,
                                  .view = has_view ? std::nullopt : std::optional(view_),
                                  .sent = now,
                                  .echo = peer.last ? std::optional(peer.last->sent) : std::nullopt,
                                  .is_settled = is_settled_,
                                  .is_ready = is_ready_,
                                  .is_veteran = is_veteran_,
                                  .port = port_});
}

void Membership::send_to_all(Milliseconds now) {
  for (const auto& [id, peer] : peers_) {
    if (!peer.is_gone) {
      send(id, peer, now);
    }
  }
}

}  // namespace isograd::elastic

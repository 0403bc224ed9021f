#include "job/protocol.h"

#include "base/text.h"

namespace isograd {
namespace {

/// At the end of a job all ranks leave at about the same time. These delays spare them the election
/// of a new coordinator, and let one message report many departures.
constexpr Milliseconds kElectionDelay{50};
constexpr Milliseconds kGoodbyeDelay{20};

Json departures(const std::vector<int>& ranks, Presence how) {
  return {{"type", "gone"}, {"ranks", pack_ranks(ranks)}, {"how", how}};
}

}  // namespace

Monitor::Protocol::Protocol(int rank, int size, std::string token, const std::string& address)
    : status(size),
      address(address),
      rank_(rank),
      size_(size),
      token_(std::move(token)),
      links(address, {.message = [this](LinkId id, const std::string& raw) { receive(id, raw); },
                      .lost = [this](LinkId id) { lose(id); }}) {}

void Monitor::Protocol::attach(const Endpoint& coordinator,
                               std::shared_ptr<std::promise<bool>> admitted) {
  admitted_ = std::move(admitted);
  dial(0, coordinator);
}

std::vector<int> Monitor::Protocol::unattached() const {
  std::vector<int> ranks;
  for (int rank = 1; rank < size_; ++rank) {
    if (!link_of_.contains(rank)) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

void Monitor::Protocol::begin(Roster roster) {
  roster_ = std::move(roster);
  heartbeat_.emplace(roster_.peer_timeout);
  greeted_.clear();
  elect();
  beat();
}

void Monitor::Protocol::spread(const Failure& failure) {
  failure_ = {{"type", "failure"}, {"fault", failure.fault}, {"message", failure.message}};
  // This process may be about to end, so it cannot wait to replace a coordinator that has gone.
  elect();
  send_to_all(failure_);
}

void Monitor::Protocol::say_goodbye() {
  leaving_ = true;
  pass_on_departures();
  send_to_all(departures({rank_}, Presence::Left));
}

void Monitor::Protocol::dial(int rank, const Endpoint& endpoint) {
  const LinkId id = links.dial(endpoint.address, endpoint.port);
  rank_of_[id] = rank;
  link_of_[rank] = id;
  unanswered_.insert(id);
  links.send(id, encode({{"token", token_},
                         {"rank", rank_},
                         {"size", size_},
                         {"address", address},
                         {"port", links.port()}}));
}

// NOLINTBEGIN(misc-no-recursion): the coordinator hands its own messages to itself.
void Monitor::Protocol::send(int rank, const Json& message) {
  if (rank == rank_) {
    handle(rank, message);
  } else if (const auto link = link_of_.find(rank); link != link_of_.end()) {
    links.send(link->second, encode(message));
  }
}

void Monitor::Protocol::send_to_all(const Json& message) {
  const std::string raw = encode(message);
  for (const auto& [id, rank] : rank_of_) {
    links.send(id, raw);
  }
}

void Monitor::Protocol::receive(LinkId id, const std::string& raw) {
  try {
    const Json message = Json::parse(raw);
    if (const auto known = rank_of_.find(id); known != rank_of_.end()) {
      unanswered_.erase(id);
      handle(known->second, message);
    } else {
      greet(id, message);
    }
  } catch (const Json::exception&) {
    links.close(id);
    lose(id);
  }
}

void Monitor::Protocol::greet(LinkId id, const Json& hello) {
  if (hello.at("token") != token_) {
    links.close(id);
    return;
  }
  links.trust(id);
  const int rank = hello.at("rank");
  const int size = hello.at("size");
  if (size != size_ || rank < 0 || rank >= size_) {
    fail({Fault::Mismatch,
          text("The world size differs between ranks: rank ", rank_, " has ", size_, ", rank ",
               rank, " has ", size, ". Start every rank with the same one.")});
  } else if (!heartbeat_ && rank_ == 0 && (rank == 0 || link_of_.contains(rank))) {
    fail({Fault::Mismatch, text("Two processes claim rank ", rank,
                                ". Give each its own rank, and each job its own address.")});
  } else {
    greeted_[rank] = {hello.at("address"), hello.at("port")};
    rank_of_[id] = rank;
    link_of_.emplace(rank, id);
  }
  if (!failure_.is_null()) {
    links.send(id, encode(failure_));
  }
  // Without a goodbye, the end of a link that was answered counts as a death.
  if (leaving_) {
    links.send(id, encode(departures({rank_}, Presence::Left)));
  }
  links.send(id, encode({{"type", "welcome"}}));
}

void Monitor::Protocol::handle(int sender, const Json& message) {
  // A rank that was declared lost and then wakes up may report the others as lost, so it is
  // ignored.
  if (status.presence(sender) == Presence::Silent) {
    return;
  }
  if (heartbeat_) {
    heartbeat_->hear(sender);
  }
  const std::string type = message.at("type");
  if (type == "welcome") {
    answer_attach(true);
  } else if (type == "failure") {
    fail({message.at("fault"), message.at("message")});
  } else if (type == "gone") {
    for (const int rank : unpack_ranks(message.at("ranks"), size_)) {
      depart(rank, message.at("how"));
    }
  } else if (type == "offer" && !leaving_) {
    // A coordinator that is leaving might answer only some members. They all ask the next one
    // instead.
    collect(sender, message);
  } else if (type == "values") {
    relay(message);
  } else if (type == "blocked") {
    note_blocked(sender, message);
  } else if (type == "overdue") {
    ask_who_is_late(sender, message);
  } else if (type == "question") {
    answer(message);
  } else if (type == "behind") {
    if (const auto query = queries_.find(message.at("key")); query != queries_.end()) {
      query->second.answers[sender] = message;
    }
  } else if (type == "warning") {
    announce(message.at("key"), message.at("text"));
  }
}

void Monitor::Protocol::fail(const Failure& failure) {
  if (status.record(failure)) {
    spread(failure);
  }
}

void Monitor::Protocol::answer_attach(bool admitted) {
  if (admitted_) {
    std::exchange(admitted_, nullptr)->set_value(admitted);
  }
}

void Monitor::Protocol::lose(LinkId id) {
  if (auto link = rank_of_.extract(id)) {
    // A rank that never answered this link may have said goodbye to an earlier coordinator, so it
    // counts as having left.
    depart(link.mapped(), unanswered_.erase(id) > 0 ? Presence::Left : Presence::Died);
    answer_attach(false);
  }
}

void Monitor::Protocol::depart(int rank, Presence how) {
  if (rank == rank_ && how == Presence::Silent) {
    status.record({Fault::Peer, text("The other ranks have given up on rank ", rank,
                                     ", which is this one: it was frozen or cut off for longer "
                                     "than ISOGRAD_PEER_TIMEOUT.")});
  }
  if (rank == rank_ || !status.record_departure(rank, how)) {
    return;
  }
  blocked_.erase(rank);
  if (coordinator_ == rank_) {
    if (unsent_departures_.insert(rank); unsent_departures_.size() == 1) {
      links.post([this] { pass_on_departures(); }, kGoodbyeDelay);
    }
    if (how != Presence::Left) {
      pass_on_departures();
    }
  } else if (coordinator_ == rank) {
    if (how == Presence::Silent) {
      send(rank, departures({rank}, how));
    }
    links.post([this] { elect(); }, failure_.is_null() ? kElectionDelay : Milliseconds(0));
  }
}

void Monitor::Protocol::pass_on_departures() {
  std::map<Presence, std::vector<int>> ranks;
  for (const int rank : std::exchange(unsent_departures_, {})) {
    ranks[status.presence(rank)].push_back(rank);
  }
  for (const auto& [how, gone] : ranks) {
    send_to_all(departures(gone, how));
  }
}

void Monitor::Protocol::elect() {
  if (!heartbeat_ || status.presence(coordinator_) == Presence::Here) {
    return;
  }
  while (status.presence(coordinator_) != Presence::Here) {
    ++coordinator_;
  }
  // The new coordinator dials everyone, or it would not notice a rank that died in the meantime.
  for (int rank = coordinator_; rank < (coordinator_ == rank_ ? size_ : coordinator_ + 1); ++rank) {
    if (rank != rank_ && status.presence(rank) == Presence::Here && !link_of_.contains(rank)) {
      dial(rank, roster_.endpoints[rank]);
    }
  }
  // The old coordinator may have gone before it had told everyone of these departures.
  for (int rank = 0; coordinator_ == rank_ && rank < size_; ++rank) {
    if (status.presence(rank) != Presence::Here) {
      unsent_departures_.insert(rank);
    }
  }
  pass_on_departures();
  // It may also have lost the failure, this rank's report and its contributions, so they are sent
  // again.
  if (!failure_.is_null()) {
    send_to_all(failure_);
  }
  std::vector<Json> pending(1, report_);
  for (const auto& [key, contribution] : exchanges_) {
    pending.push_back(contribution.message);
  }
  for (const Json& message : pending) {
    if (!message.is_null()) {
      send(coordinator_, message);
    }
  }
}
// NOLINTEND(misc-no-recursion)

}  // namespace isograd

#include "job/monitor.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>

#include "base/text.h"
#include "job/links.h"

namespace isograd {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Progress, collectives, sends, receives)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Need, call, channel, ranks, counted, count)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Blockage, need, progress)

namespace {

using Json = nlohmann::json;

constexpr Milliseconds kFlushLimit{1000};
/// At the end of a job all ranks go at about the same time, and need no new hub.
constexpr Milliseconds kElectionDelay{50};

std::string encode(const Json& message) {
  return message.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json departure(int rank, Presence how) {
  return {{"type", "gone"}, {"rank", rank}, {"how", how}};
}

}  // namespace

/// The state and the handlers, which belong to the links' thread. `status` is shared.
class Monitor::Protocol {
 public:
  Protocol(int rank, int size, std::string token, const std::string& address)
      : status(size),
        address(address),
        rank_(rank),
        size_(size),
        token_(std::move(token)),
        links(address, {.message = [this](LinkId id, const std::string& raw) { receive(id, raw); },
                        .lost = [this](LinkId id) { lose(id); }}) {}

  void attach(const Endpoint& hub, std::shared_ptr<std::promise<bool>> admitted) {
    admitted_ = std::move(admitted);
    dial(0, hub);
  }

  [[nodiscard]] std::vector<int> unattached() const {
    std::vector<int> ranks;
    for (int rank = 1; rank < size_; ++rank) {
      if (!link_of_.contains(rank)) {
        ranks.push_back(rank);
      }
    }
    return ranks;
  }

  void set_roster(std::vector<Endpoint> endpoints) {
    roster_ = std::move(endpoints);
    elect();
  }

  void exchange(const std::string& key, const std::vector<int>& members, const std::string& value,
                std::shared_ptr<std::promise<std::vector<std::string>>> result) {
    const Json offer{{"type", "offer"}, {"key", key}, {"members", members}, {"value", value}};
    offers_[key] = {offer, std::move(result)};
    send(hub_, offer);
  }

  void spread(const Failure& failure) {
    failure_ = {{"type", "failure"}, {"fault", failure.fault}, {"message", failure.message}};
    // This process may be about to end, so it cannot wait to replace a hub that has gone.
    elect();
    send_to_all(failure_);
  }

  void report(const std::optional<Blockage>& blockage) {
    report_ =
        blockage ? Json{{"type", "blocked"}, {"blockage", *blockage}} : Json{{"type", "unblocked"}};
    send(hub_, report_);
  }

  void say_goodbye() {
    leaving_ = true;
    send_to_all(departure(rank_, Presence::Left));
  }

  Status status;
  const std::string address;
  std::once_flag left;

 private:
  struct Offer {
    Json message;
    std::shared_ptr<std::promise<std::vector<std::string>>> result;
  };

  void dial(int rank, const Endpoint& endpoint) {
    const LinkId id = links.dial(endpoint.address, endpoint.port);
    rank_of_[id] = rank;
    link_of_[rank] = id;
    unanswered_.insert(id);
    links.send(id, encode({{"token", token_}, {"rank", rank_}, {"size", size_}}));
  }

  // NOLINTBEGIN(misc-no-recursion): the hub hands its own messages to itself.
  void send(int rank, const Json& message) {
    if (rank == rank_) {
      handle(rank, message);
    } else if (const auto link = link_of_.find(rank); link != link_of_.end()) {
      links.send(link->second, encode(message));
    }
  }

  void send_to_all(const Json& message) {
    const std::string raw = encode(message);
    for (const auto& [id, rank] : rank_of_) {
      links.send(id, raw);
    }
  }

  void receive(LinkId id, const std::string& raw) {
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

  void greet(LinkId id, const Json& hello) {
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
    } else if (roster_.empty() && rank_ == 0 && (rank == 0 || link_of_.contains(rank))) {
      fail({Fault::Mismatch, text("Two processes claim rank ", rank,
                                  ". Give each its own rank, and each job its own address.")});
    } else {
      rank_of_[id] = rank;
      link_of_.emplace(rank, id);
    }
    if (!failure_.is_null()) {
      links.send(id, encode(failure_));
    }
    // Without a goodbye, the end of a link that was answered counts as a death.
    if (leaving_) {
      links.send(id, encode(departure(rank_, Presence::Left)));
    }
    links.send(id, encode({{"type", "welcome"}}));
  }

  void handle(int sender, const Json& message) {
    const std::string type = message.at("type");
    if (type == "welcome") {
      answer_attach(true);
    } else if (type == "failure") {
      fail({message.at("fault"), message.at("message")});
    } else if (type == "gone") {
      depart(message.at("rank"), message.at("how"));
    } else if (type == "offer" && !leaving_) {
      // A hub that is leaving might answer only some members. They all ask the next one instead.
      collect(sender, message);
    } else if (type == "values") {
      if (auto offer = offers_.extract(message.at("key").get<std::string>())) {
        offer.mapped().result->set_value(message.at("values"));
      }
    } else if (type == "blocked") {
      blocked_[sender] = message.at("blockage");
      if (const auto deadlock = find_deadlock(blocked_, sender)) {
        fail({Fault::Mismatch, *deadlock});
      }
    } else if (type == "unblocked") {
      blocked_.erase(sender);
    }
  }

  void collect(int sender, const Json& offer) {
    const std::string key = offer.at("key");
    const std::vector<int> members = offer.at("members");
    auto& values = collected_[key];
    values[sender] = offer.at("value");
    if (values.size() < members.size()) {
      return;
    }
    Json reply{{"type", "values"}, {"key", key}};
    for (const int member : members) {
      reply["values"].push_back(values[member]);
    }
    collected_.erase(key);
    for (const int member : members) {
      send(member, reply);
    }
  }
  // NOLINTEND(misc-no-recursion)

  void fail(const Failure& failure) {
    if (status.record(failure)) {
      spread(failure);
    }
  }

  void answer_attach(bool admitted) {
    if (admitted_) {
      std::exchange(admitted_, nullptr)->set_value(admitted);
    }
  }

  void lose(LinkId id) {
    if (auto link = rank_of_.extract(id)) {
      // A rank that cannot be dialled may have said its goodbye to an earlier hub.
      depart(link.mapped(), unanswered_.erase(id) > 0 ? Presence::Left : Presence::Died);
      answer_attach(false);
    }
  }

  void depart(int rank, Presence how) {
    if (rank < 0 || rank >= size_ || rank == rank_ || !status.record_departure(rank, how)) {
      return;
    }
    blocked_.erase(rank);
    if (hub_ == rank_) {
      send_to_all(departure(rank, how));
    } else if (hub_ == rank) {
      links.post([this] { elect(); }, failure_.is_null() ? kElectionDelay : Milliseconds(0));
    }
  }

  void elect() {
    if (roster_.empty() || status.presence(hub_) == Presence::Here) {
      return;
    }
    while (status.presence(hub_) != Presence::Here) {
      ++hub_;
    }
    // The new hub dials everyone, or it would not notice a rank that died in the meantime.
    for (int rank = hub_; rank < (hub_ == rank_ ? size_ : hub_ + 1); ++rank) {
      if (rank != rank_ && status.presence(rank) == Presence::Here && !link_of_.contains(rank)) {
        dial(rank, roster_[rank]);
      }
    }
    // The old hub may have gone before it had passed these on to everyone.
    for (int rank = 0; hub_ == rank_ && rank < size_; ++rank) {
      if (status.presence(rank) != Presence::Here) {
        send_to_all(departure(rank, status.presence(rank)));
      }
    }
    // And it may have taken these with it.
    if (!failure_.is_null()) {
      send_to_all(failure_);
    }
    std::vector<Json> pending(1, report_);
    for (const auto& [key, offer] : offers_) {
      pending.push_back(offer.message);
    }
    for (const Json& message : pending) {
      if (!message.is_null()) {
        send(hub_, message);
      }
    }
  }

  const int rank_;
  const int size_;
  const std::string token_;
  int hub_ = 0;
  bool leaving_ = false;
  std::vector<Endpoint> roster_;
  /// Two ranks that dial each other at once have two links, and send on the first.
  std::map<LinkId, int> rank_of_;
  std::map<int, LinkId> link_of_;
  std::set<LinkId> unanswered_;
  std::shared_ptr<std::promise<bool>> admitted_;
  std::map<std::string, Offer> offers_;
  Json failure_;
  Json report_;
  // The hub's part.
  std::map<std::string, std::map<int, std::string>> collected_;
  std::map<int, Blockage> blocked_;

 public:
  /// Last, because its thread uses the rest.
  Links links;
};

Monitor::Monitor(int rank, int size, std::string token, const std::string& address)
    : protocol_(std::make_unique<Protocol>(rank, size, std::move(token), address)) {}

Monitor::~Monitor() {
  leave();
}

Endpoint Monitor::endpoint() const {
  return {protocol_->address, protocol_->links.port()};
}

const Status& Monitor::status() const {
  return protocol_->status;
}

std::future<bool> Monitor::attach(const Endpoint& hub) {
  auto admitted = std::make_shared<std::promise<bool>>();
  protocol_->links.post([this, hub, admitted] { protocol_->attach(hub, admitted); });
  return admitted->get_future();
}

std::vector<int> Monitor::unattached() {
  auto ranks = std::make_shared<std::promise<std::vector<int>>>();
  protocol_->links.post([this, ranks] { ranks->set_value(protocol_->unattached()); });
  return ranks->get_future().get();
}

void Monitor::set_roster(std::vector<Endpoint> endpoints) {
  protocol_->links.post(
      [this, endpoints = std::move(endpoints)] { protocol_->set_roster(endpoints); });
}

std::future<std::vector<std::string>> Monitor::exchange(std::string key, std::vector<int> members,
                                                        std::string value) {
  auto result = std::make_shared<std::promise<std::vector<std::string>>>();
  protocol_->links.post([this, key = std::move(key), members = std::move(members),
                         value = std::move(value),
                         result] { protocol_->exchange(key, members, value, result); });
  return result->get_future();
}

void Monitor::fail(const Failure& failure) {
  if (protocol_->status.record(failure)) {
    protocol_->links.post([this, failure] { protocol_->spread(failure); });
    // The caller is about to throw, which may end the process without a goodbye.
    protocol_->links.flush(kFlushLimit);
  }
}

void Monitor::report(std::optional<Blockage> blockage) {
  protocol_->links.post([this, blockage = std::move(blockage)] { protocol_->report(blockage); });
}

void Monitor::leave() {
  std::call_once(protocol_->left, [this] {
    protocol_->links.post([this] { protocol_->say_goodbye(); });
    protocol_->links.flush(kFlushLimit);
    protocol_->links.stop();
    protocol_->status.record({Fault::Peer, "This process has left the job."});
  });
}

}  // namespace isograd

#include "elastic/node.h"

#include <unistd.h>

#include <algorithm>
#include <limits>

#include "base/network.h"
#include "base/settings.h"
#include "base/text.h"
#include "elastic/launch_log.h"
#include "elastic/node_json.h"

namespace isograd::elastic {
namespace {

/// A process that is being killed closes its sockets one by one, so its port may still take a
/// connection after its links have broken. Each further try waits twice as long.
constexpr int kMostRedials = 8;

Milliseconds now() {
  return std::chrono::duration_cast<Milliseconds>(Clock::now().time_since_epoch());
}

Json pack_gossip(const Gossip& gossip) {
  return {
      {"digest", gossip.digest},      {"view", gossip.view ? Json(*gossip.view) : Json()},
      {"sent", gossip.sent.count()},  {"echo", gossip.echo ? Json(gossip.echo->count()) : Json()},
      {"settled", gossip.is_settled}, {"ready", gossip.is_ready},
      {"veteran", gossip.is_veteran}, {"port", gossip.port}};
}

Gossip unpack_gossip(ProcessId from, const Json& json) {
  const Json& view = json.at("view");
  const Json& echo = json.at("echo");
  return {
      .from = from,
      .digest = json.at("digest"),
      .view = view.is_null() ? std::nullopt : std::optional(view.get<View>()),
      .sent = Milliseconds(json.at("sent").get<std::int64_t>()),
      .echo = echo.is_null() ? std::nullopt : std::optional(Milliseconds(echo.get<std::int64_t>())),
      .is_settled = json.at("settled"),
      .is_ready = json.at("ready"),
      .is_veteran = json.at("veteran"),
      .port = json.at("port")};
}

}  // namespace

std::string Notice::encode() const {
  return isograd::encode({{"job", job}, {"processes", processes}, {"members", members}});
}

std::optional<Notice> Notice::decode(const std::string& encoded) {
  try {
    const Json json = Json::parse(encoded);
    Notice notice{json.at("job"), json.at("processes"), json.at("members")};
    return notice.members.empty() ? std::nullopt : std::optional(notice);
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

std::string encode(const Member& member) {
  return isograd::encode(Json(member));
}

Member decode_member(const std::string& encoded) {
  return Json::parse(encoded);
}

Node::Node(const std::string& address, Milliseconds limit, Credentials credentials,
           Handlers handlers)
    : limit_(limit),
      credentials_(std::move(credentials)),
      handlers_(std::move(handlers)),
      links_(address,
             {.message = [this](LinkId link, const std::string& raw) { receive(link, raw); },
              .lost = [this](LinkId link) { lose(link); },
              .refused = [this](LinkId link) { refused(link); }}) {
  self_ = {.endpoint = {address, links_.port()},
           .host_identity = host_identity(),
           .name = text("process ", ::getpid(), " on ", host_name()),
           .launch_id = launch_id_of(variable("RANK").value_or(""),
                                     variable("TORCHELASTIC_RESTART_COUNT").value_or("")),
           .lifeline = lifeline_.name()};
}

Node::~Node() {
  links_.stop();
}

void Node::found(const std::vector<Member>& founders, int rank, std::string job,
                 std::string token) {
  id_ = rank;
  View first;
  for (const Member& founder : founders) {
    first.members.emplace(first.members.size(), founder);
  }
  links_.post([this, first, job = std::move(job), token = std::move(token)] {
    next_.job = job;
    next_.token = token;
    start(first, Membership::Start::Founder);
  });
  await(limit_, [](const State& state) { return state.digest != 0; });
}

void Node::start(const View& first, Membership::Start start) {
  membership_.emplace(id_, first, start, limit_, now());
  links_.post([this] { tick(); }, membership_->period());
  flush();
}

void Node::tick() {
  redials_.clear();
  membership_->tick(now());
  flush();
  // Links to lost processes stay until here, so that the news of their loss has left.
  const auto close_if_lost = [&](ProcessId peer, LinkId link) {
    const bool is_lost =
        membership_->view().lost.contains(peer) && membership_->endpoint_of(peer) == nullptr;
    if (is_lost) {
      links_.post([this, link] { links_.close(link); }, membership_->period());
    }
    return is_lost;
  };
  std::erase_if(outgoing_,
                [&](const auto& each) { return close_if_lost(each.first, each.second); });
  std::erase_if(incoming_,
                [&](const auto& each) { return close_if_lost(each.second, each.first); });
  links_.post([this] { tick(); }, membership_->period());
}

void Node::post(std::function<void(Membership&)> event) {
  links_.post([this, event = std::move(event)] {
    if (membership_) {
      event(*membership_);
      flush();
    }
  });
}

void Node::renew(std::uint64_t digest) {
  post([=](Membership& membership) { membership.renew(digest, now()); });
}

void Node::offer_port(std::uint64_t digest, std::uint16_t port) {
  post([=](Membership& membership) { membership.offer_port(digest, port, now()); });
}

void Node::leave(std::int64_t finished_calls, const Failure& failure) {
  post([=](Membership& membership) { membership.leave(finished_calls, failure, now()); });
}

void Node::admit_waiting() {
  post([this](Membership& membership) {
    for (auto& [link, knock] : others_knocks_) {
      if (const auto joiner = std::exchange(knock.joiner, std::nullopt)) {
        membership.admit(joiner->first, joiner->second, now());
      }
    }
  });
}

Node::State Node::await(Milliseconds limit, const std::function<bool(const State&)>& holds) const {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, limit, [&] { return holds(state_); });
  return state_;
}

void Node::receive(LinkId link, const std::string& raw) {
  try {
    const Json message = Json::parse(raw);
    if (const auto sender = incoming_.find(link); sender != incoming_.end()) {
      take_gossip(unpack_gossip(sender->second, message));
    } else if (own_knocks_.contains(link)) {
      continue_knock(link, message);
    } else if (!message.contains("token")) {
      answer_knock(link, message);
    } else if (!next_.token.empty() && message.at("token") == next_.token &&
               message.at("to") == id_) {
      links_.trust(link);
      incoming_[link] = message.at("from");
    } else {
      links_.close(link);
    }
  } catch (const Json::exception&) {
    links_.close(link);
    lose(link);
  }
  flush();
}

void Node::take_gossip(const Gossip& gossip) {
  if (!membership_ && gossip.view && gossip.view->members.contains(id_)) {
    start(*gossip.view, Membership::Start::Joiner);
    close_knocks();
  }
  if (membership_) {
    membership_->receive(gossip, now());
  }
}

void Node::refused(LinkId link) {
  own_knocks_.erase(link);
  for (const auto& [peer, dialled] : outgoing_) {
    if (dialled == link) {
      membership_->found_dead(peer, now());
    }
  }
}

// A broken link proves nothing. Dialling again shows whether the process is gone.
void Node::lose(LinkId link) {
  incoming_.erase(link);
  others_knocks_.erase(link);
  next_.had_no_answer = own_knocks_.erase(link) > 0 ? !next_.was_accepted : next_.had_no_answer;
  const auto found = std::ranges::find(outgoing_, link, &decltype(outgoing_)::value_type::second);
  if (found != outgoing_.end()) {
    const ProcessId peer = found->first;
    outgoing_.erase(found);
    if (const int tries = redials_[peer]++; tries < kMostRedials) {
      const auto redial = [this, peer] {
        membership_->repeat_to(peer, now());
        flush();
      };
      links_.post(redial, Milliseconds((1 << tries) - 1));
    }
  }
  flush();
}

LinkId Node::link_to(ProcessId peer, const Endpoint& endpoint) {
  if (!outgoing_.contains(peer)) {
    outgoing_[peer] = links_.dial(endpoint.address, endpoint.port);
    links_.send(outgoing_[peer],
                isograd::encode({{"token", next_.token}, {"from", id_}, {"to", peer}}));
  }
  return outgoing_[peer];
}

// The processes of a host watch each other in a ring. The others hear of a death by gossip.
void Node::watch_next_neighbour() {
  const std::map<ProcessId, Member>& members = membership_->view().members;
  const auto is_neighbour = [&](const auto& each) {
    return each.first != id_ && each.second.host_identity == self_.host_identity;
  };
  auto next = std::find_if(members.upper_bound(id_), members.end(), is_neighbour);
  next = next != members.end() ? next : std::ranges::find_if(members, is_neighbour);
  if (next == members.end()) {
    lifeline_.watch({}, nullptr);
    return;
  }
  lifeline_.watch(next->second.lifeline, [this, peer = next->first] {
    post([peer](Membership& membership) { membership.found_dead(peer, now()); });
  });
}

void Node::count_departures() {
  const std::size_t departures = membership_->ending() ? std::numeric_limits<std::size_t>::max()
                                                       : membership_->view().departures();
  if (std::exchange(departures_, departures) != departures) {
    handlers_.departed(departures);
  }
}

void Node::flush() {
  bool has_changed = false;
  if (membership_) {
    has_changed = next_.digest != membership_->digest() || next_.ending != membership_->ending();
    if (has_changed) {
      count_departures();
    }
    for (const auto& [peer, gossip] : membership_->take_outbox()) {
      if (const Endpoint* endpoint = membership_->endpoint_of(peer)) {
        link_to(peer, *endpoint);
      }
      if (const auto link = outgoing_.find(peer); link != outgoing_.end()) {
        links_.send(link->second, isograd::encode(pack_gossip(gossip)));
      }
    }
    next_.digest = membership_->digest();
    next_.is_installed = membership_->is_installed();
    next_.port = membership_->port();
    next_.ending = membership_->ending();
    next_.has_left_last = membership_->has_left_last();
  }
  next_.open_knocks = static_cast<int>(own_knocks_.size());
  next_.has_waiting_joiner = std::ranges::any_of(
      others_knocks_, [](const auto& each) { return each.second.joiner.has_value(); });
  {
    const std::scoped_lock lock(mutex_);
    // A view is large, and changes seldom.
    View kept = std::move(state_.view);
    state_ = next_;
    state_.view = std::move(kept);
    if (has_changed) {
      state_.view = membership_->view();
    }
  }
  changed_.notify_all();
  if (has_changed) {
    watch_next_neighbour();
    handlers_.changed(state_);
  }
}

}  // namespace isograd::elastic

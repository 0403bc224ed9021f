// How a joiner knocks. After the handshake of rpc/handshake.h it sends its description, and the
// member puts it off, or answers with a refusal or with the job's token.

#include <algorithm>
#include <random>

#include "base/text.h"
#include "elastic/node.h"
#include "elastic/node_json.h"

namespace isograd::elastic {
namespace {

using Lines = std::vector<std::string>;

constexpr const char* kWrongSecret =
    "This process could not prove that it belongs to the job. Give all processes the same "
    "ISOGRAD_SECRET. Without one, only the job's own user can join, on a host of the job.";

/// Empty if they are equal.
std::string describe_difference(const Lines& own, const Lines& joiners) {
  const auto [ours, theirs] = std::ranges::mismatch(own, joiners);
  if (ours == own.end() && theirs == joiners.end()) {
    return {};
  }
  return text("This process differs from the job that it would join: the job has ",
              ours != own.end() ? *ours : "nothing more", ", this process has ",
              theirs != joiners.end() ? *theirs : "nothing more",
              ". Start it with the same model and settings.");
}

}  // namespace

void Node::knock(const Notice& notice) {
  id_ = (notice.processes << 32) | std::random_device()();
  links_.post([this, notice] {
    next_.job = notice.job;
    for (const Member& member : notice.members) {
      const LinkId link = links_.dial(member.endpoint.address, member.endpoint.port);
      own_knocks_[link].hello.nonce = rpc::make_nonce();
      links_.send(link, isograd::encode({{"job", notice.job}}));
    }
    flush();
  });
  await(limit_, [](const State& state) { return !state.job.empty(); });
}

rpc::Hmac Node::proof(rpc::HandshakeRole role, const Knock& knock) const {
  return rpc::handshake_hmac(next_.job + credentials_.secret, role, /*server=*/0, knock.challenge,
                             knock.hello);
}

void Node::answer_knock(LinkId link, const Json& message) {
  const auto answer = [&](const Json& json) { links_.send(link, isograd::encode(json)); };
  const auto [entry, is_new] = others_knocks_.try_emplace(link);
  Knock& knock = entry->second;
  if (is_new && membership_ && message.at("job") == next_.job) {
    knock.challenge = rpc::make_nonce();
    answer({{"challenge", knock.challenge}});
    // A link that is never trusted is closed without notice.
    links_.post(
        [this, link] {
          if (const auto found = others_knocks_.find(link);
              found != others_knocks_.end() && !found->second.is_proven) {
            others_knocks_.erase(found);
          }
        },
        std::chrono::minutes(1));
  } else if (is_new) {
    others_knocks_.erase(entry);
    answer({{"other job", true}});
  } else if (!knock.is_proven) {
    knock.hello.nonce = message.at("nonce");
    knock.is_proven = rpc::are_equal(message.at("proof"), proof(rpc::HandshakeRole::Client, knock));
    if (knock.is_proven) {
      links_.trust(link);
      answer({{"proof", proof(rpc::HandshakeRole::Server, knock)}});
    } else {
      others_knocks_.erase(entry);
      answer({{"refusal", kWrongSecret}});
    }
  } else {
    answer_request(link, knock, message);
  }
}

void Node::answer_request(LinkId link, Knock& knock, const Json& request) {
  // A malformed request throws here, so none is kept for later.
  const std::pair<ProcessId, Member> joiner(request.at("id"), request.at("member"));
  const std::string difference = describe_difference(
      Json::parse(isograd::encode(credentials_.description)), request.at("description"));
  Json answer;
  if (departures_ > outlived_departures_) {
    knock.request = request;
    answer = {{"later", true}};
  } else if (!difference.empty()) {
    answer = {{"refusal", difference}};
  } else {
    knock.joiner = joiner;
    answer = {{"key", next_.token}};
  }
  links_.send(link, isograd::encode(answer));
}

void Node::go_on(std::size_t departures) {
  links_.post([this, departures] {
    outlived_departures_ = departures;
    for (auto& [link, knock] : others_knocks_) {
      if (const std::optional<Json> request = std::exchange(knock.request, std::nullopt)) {
        answer_request(link, knock, *request);
      }
    }
    flush();
  });
}

void Node::continue_knock(LinkId link, const Json& message) {
  Knock& knock = own_knocks_.at(link);
  if (message.contains("challenge")) {
    knock.challenge = message.at("challenge");
    links_.send(link, isograd::encode({{"nonce", knock.hello.nonce},
                                       {"proof", proof(rpc::HandshakeRole::Client, knock)}}));
    return;
  }
  if (message.contains("proof") &&
      rpc::are_equal(message.at("proof"), proof(rpc::HandshakeRole::Server, knock))) {
    knock.is_proven = true;
    links_.send(link,
                isograd::encode(
                    {{"id", id_}, {"member", self_}, {"description", credentials_.description}}));
    return;
  }
  if (message.contains("key") && knock.is_proven) {
    next_.token = message.at("key");
    next_.was_accepted = true;
    return;
  }
  // The answer follows if the run goes on, and the link closes if it ends.
  if (message.contains("later") && knock.is_proven) {
    next_.was_put_off = true;
    return;
  }
  if (!message.contains("other job")) {
    next_.refusal = knock.is_proven ? message.at("refusal").get<std::string>() : kWrongSecret;
  }
  links_.close(link);
  own_knocks_.erase(link);
}

void Node::close_knocks() {
  for (const auto& [link, knock] : std::exchange(own_knocks_, {})) {
    links_.close(link);
  }
}

}  // namespace isograd::elastic

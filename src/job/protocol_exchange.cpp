// Each member sends its value to the coordinator. All values then go down a tree, so that no rank
// sends them more than `kFanOut` times.

#include <algorithm>

#include "job/protocol.h"

namespace isograd {

void Monitor::Protocol::exchange(const std::string& key, const std::vector<int>& members,
                                 const std::string& value,
                                 std::shared_ptr<std::promise<Values>> result) {
  const Json contribution{{"type", "offer"},
                          {"key", key},
                          {"place", std::ranges::find(members, rank_) - members.begin()},
                          {"count", members.size()},
                          {"value", value}};
  exchanges_[key] = {contribution, std::move(result)};
  send(coordinator_, contribution);
}

void Monitor::Protocol::collect(int sender, const Json& contribution) {
  const std::string key = contribution.at("key");
  auto& contributions = collected_[key];
  contributions[contribution.at("place")] = {sender, contribution.at("value")};
  if (contributions.size() < contribution.at("count").get<std::size_t>()) {
    return;
  }
  Json reply{{"type", "values"}, {"key", key}, {"is_member", false}, {"next", Json::array()}};
  for (const auto& [place, entry] : contributions) {
    const auto& [member, value] = entry;
    reply["values"].push_back(value);
    if (member == rank_) {
      reply["is_member"] = true;
    } else {
      const Endpoint& endpoint = heartbeat_ ? roster_.endpoints[member] : greeted_[member];
      reply["next"].push_back({member, endpoint.address, endpoint.port});
    }
  }
  collected_.erase(key);
  relay(std::move(reply));
}

void Monitor::Protocol::relay(Json message) {
  const bool is_member = std::exchange(message.at("is_member"), true);
  const Json::array_t next = message.at("next");
  const std::size_t share = (next.size() + kFanOut - 1) / kFanOut;
  for (std::size_t first = 0; first < next.size(); first += share) {
    const int rank = next[first].at(0);
    if (!link_of_.contains(rank)) {
      dial(rank, {next[first].at(1), next[first].at(2)});
    }
    message["next"] = Json::array_t(next.begin() + first + 1,
                                    next.begin() + std::min(first + share, next.size()));
    links.send(link_of_[rank], encode(message));
  }
  // Last, since this rank may leave as soon as it has its values.
  if (is_member) {
    if (auto contribution = exchanges_.extract(message.at("key").get<std::string>())) {
      contribution.mapped().result->set_value(message.at("values"));
    }
  }
}

}  // namespace isograd

#include "job/messages.h"

namespace isograd {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Progress, collectives, sends, receives)

std::string encode(const Json& message) {
  return message.dump(-1, ' ', false, Json::error_handler_t::replace);
}

Json pack_ranks(const std::vector<int>& ranks) {
  std::vector<std::pair<int, int>> runs;
  for (const int rank : ranks) {
    if (runs.empty() || runs.back().second != rank) {
      runs.emplace_back(rank, rank);
    }
    ++runs.back().second;
  }
  return runs;
}

std::vector<int> unpack_ranks(const Json& runs, int size) {
  std::vector<int> ranks;
  for (const auto& [begin, end] : runs.get<std::vector<std::pair<int, int>>>()) {
    for (int rank = std::max(begin, 0); rank < std::min(end, size); ++rank) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

Json pack(const WaitTarget& target) {
  return Json::array(
      {target.call, target.comm, pack_ranks(target.ranks), target.counted, target.count});
}

WaitTarget unpack_target(const Json& packed, int size) {
  return {packed.at(0), packed.at(1), unpack_ranks(packed.at(2), size), packed.at(3), packed.at(4)};
}

Json pack(const BlockedThread& blocked_thread) {
  return Json::array({pack(blocked_thread.target), blocked_thread.progress});
}

BlockedThread unpack_blocked_thread(const Json& packed, int size) {
  return {unpack_target(packed.at(0), size), packed.at(1)};
}

}  // namespace isograd

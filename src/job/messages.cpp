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

Json pack(const WaitTarget& need) {
  return Json::array({need.call, need.comm, pack_ranks(need.ranks), need.counted, need.count});
}

WaitTarget unpack_need(const Json& packed, int size) {
  return {packed.at(0), packed.at(1), unpack_ranks(packed.at(2), size), packed.at(3), packed.at(4)};
}

Json pack(const Blockage& blockage) {
  return Json::array({pack(blockage.need), blockage.progress});
}

Blockage unpack_blockage(const Json& packed, int size) {
  return {unpack_need(packed.at(0), size), packed.at(1)};
}

}  // namespace isograd

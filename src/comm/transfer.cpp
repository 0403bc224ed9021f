#include "comm/transfer.h"

#include "base/text.h"

namespace isograd {

std::string Transfer::name(const GroupInfo& info) const {
  return text(direction == Direction::Send ? "send to " : "recv from ",
              peer == kAnyRank ? "any rank" : text("rank ", info.members[peer]), " with tag ", tag);
}

std::span<const int> Transfer::peers(const GroupInfo& info) const {
  const std::span<const int> members = info.members;
  return peer == kAnyRank ? members : members.subspan(peer, 1);
}

}  // namespace isograd

#include "comm/mailbox.h"

#include "base/text.h"
#include "job/job.h"

namespace isograd {

std::string Transfer::name(const Team& team) const {
  return text(direction == Direction::Send ? "send to " : "recv from ",
              peer == kAnyRank ? "any rank" : text("rank ", team.members[peer]), " with tag ", tag);
}

std::span<const int> Transfer::peers(const Team& team) const {
  const std::span<const int> members = team.members;
  return peer == kAnyRank ? members : members.subspan(peer, 1);
}

Envelope Envelope::of(const Transfer& transfer) {
  return {transfer.data.numel(), transfer.tag,
          static_cast<std::int32_t>(transfer.data.scalar_type())};
}

void Envelope::check(const Transfer& receive, int sender, const Team& team) const {
  const auto sent_dtype = static_cast<at::ScalarType>(dtype);
  if (count != receive.data.numel() || sent_dtype != receive.data.scalar_type()) {
    team.job->fail(Fault::Mismatch,
                   describe_transfer_mismatch(
                       text("The message with tag ", tag), team.members[sender],
                       describe_elements(count, sent_dtype), team.members[team.rank],
                       describe_elements(receive.data.numel(), receive.data.scalar_type())));
  }
}

void fail_overdue(const Team& team, const Transfer& transfer) {
  team.job->fail(Fault::Timeout,
                 text("Rank ", team.members[team.rank], " waited ",
                      Deadline(team.timeout).seconds(), " s in ", transfer.name(team),
                      ". Check the tags or, if a rank may take that long, raise ISOGRAD_TIMEOUT."));
}

}  // namespace isograd

#include "comm/p2p_transport.h"

#include "base/text.h"
#include "job/job.h"

namespace isograd {

MessageHeader MessageHeader::of(const Transfer& transfer) {
  return {transfer.data.numel(), transfer.tag,
          static_cast<std::int32_t>(transfer.data.scalar_type())};
}

void MessageHeader::check(const Transfer& receive, int sender, const GroupInfo& info) const {
  const auto sent_dtype = static_cast<at::ScalarType>(dtype);
  if (count != receive.data.numel() || sent_dtype != receive.data.scalar_type()) {
    info.job->fail(Fault::Mismatch,
                   describe_transfer_mismatch(
                       text("The message with tag ", tag), info.members[sender],
                       describe_elements(count, sent_dtype), info.members[info.rank],
                       describe_elements(receive.data.numel(), receive.data.scalar_type())));
  }
}

void fail_overdue(const GroupInfo& info, const Transfer& transfer) {
  info.job->fail(Fault::Timeout,
                 text("Rank ", info.members[info.rank], " waited ",
                      Deadline(info.timeout.get()).seconds(), " s in ", transfer.name(info),
                      ". Check the tags or, if a rank may take that long, raise ISOGRAD_TIMEOUT."));
}

}  // namespace isograd

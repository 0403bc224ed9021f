#include "comm/transport.h"

#include <algorithm>

#include "job/job.h"

namespace isograd {

void check_signatures(const GroupInfo& info, const CollectiveCall& call,
                      std::span<const Signature> signatures) {
  if (std::ranges::any_of(signatures, [&](const auto& other) { return other != call.signature; })) {
    info.job->fail(Fault::Mismatch, describe_mismatch(call, signatures, info.members));
  }
}

void check_count(const GroupInfo& info, const CollectiveCall& call, int sender, std::int64_t sent,
                 std::int64_t expected) {
  if (sent != expected) {
    const at::ScalarType dtype = call.signature.dtype;
    info.job->fail(Fault::Mismatch, describe_transfer_mismatch(call.name(), info.members[sender],
                                                               describe_elements(sent, dtype),
                                                               info.members[info.rank],
                                                               describe_elements(expected, dtype)));
  }
}

}  // namespace isograd

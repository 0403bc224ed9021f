#include "comm/transport.h"

#include <algorithm>

#include "job/job.h"

namespace isograd {

void check_signatures(const Team& team, const Call& call, std::span<const Signature> signatures) {
  if (std::ranges::any_of(signatures, [&](const auto& other) { return other != call.signature; })) {
    team.job->fail(Fault::Mismatch, describe_mismatch(call, signatures, team.members));
  }
}

void check_count(const Team& team, const Call& call, int sender, std::int64_t sent,
                 std::int64_t expected) {
  if (sent != expected) {
    const at::ScalarType dtype = call.signature.dtype;
    team.job->fail(Fault::Mismatch, describe_transfer_mismatch(call.name(), team.members[sender],
                                                               describe_elements(sent, dtype),
                                                               team.members[team.rank],
                                                               describe_elements(expected, dtype)));
  }
}

}  // namespace isograd

#pragma once

// The JSON of the messages between nodes.

#include "elastic/membership.h"
#include "job/messages.h"

namespace isograd {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Endpoint, address, port)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Failure, fault, message)

namespace elastic {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Lifeline::Name, segment, token)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Member, endpoint, host_identity, name, launch_id, lifeline)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(View, members, lost, fenced, renewals, finished_calls, failure)

}  // namespace elastic
}  // namespace isograd

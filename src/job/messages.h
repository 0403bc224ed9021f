#pragma once

// The JSON encoding of the messages between monitors.

#include <nlohmann/json.hpp>

#include <string>
#include <vector>

#include "job/deadlock.h"

namespace isograd {

using Json = nlohmann::json;

std::string encode(const Json& message);

/// Encodes ranks as ranges, so that all ranks of a large job take no more room than one.
Json pack_ranks(const std::vector<int>& ranks);
/// The reverse of `pack_ranks`. Drops ranks that a job of `size` does not have.
std::vector<int> unpack_ranks(const Json& runs, int size);

Json pack(const WaitTarget& target);
WaitTarget unpack_target(const Json& packed, int size);
Json pack(const BlockedThread& blocked_thread);
BlockedThread unpack_blocked_thread(const Json& packed, int size);

}  // namespace isograd

#pragma once

// How the control plane writes its messages.

#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "job/deadlock.h"

namespace isograd {

using Json = nlohmann::json;

std::string encode(const Json& message);

/// As runs of consecutive ranks, so that all of a large job take no more room than one.
Json pack_ranks(const std::vector<int>& ranks);
/// Keeps only ranks of a job of `size`.
std::vector<int> unpack_ranks(const Json& runs, int size);

Json pack(const WaitTarget& target);
WaitTarget unpack_target(const Json& packed, int size);
Json pack(const BlockedThread& blocked_thread);
BlockedThread unpack_blocked_thread(const Json& packed, int size);

}  // namespace isograd

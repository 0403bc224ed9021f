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

Json pack(const WaitTarget& need);
WaitTarget unpack_need(const Json& packed, int size);
Json pack(const Blockage& blockage);
Blockage unpack_blockage(const Json& packed, int size);

}  // namespace isograd

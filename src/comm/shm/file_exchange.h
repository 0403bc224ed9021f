#pragma once

#include <map>

#include "base/descriptor.h"

namespace isograd {

class Job;

/// Offers `file`, unless it is negative, to the job's other ranks on this host, and returns theirs
/// by rank. A rank that cannot be reached, or runs as another user, is left out. Collective over
/// the ranks of the host.
std::map<int, Descriptor> exchange_files(Job& job, int file);

}  // namespace isograd

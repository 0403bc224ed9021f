#pragma once

#include <memory>

#include "base/settings.h"
#include "job/rendezvous.h"

namespace isograd {

class Communicator;

/// Collective. Meets the other ranks at `point`, checks that all have the same settings, sets up
/// shared memory, and returns the communicator of all ranks.
std::shared_ptr<Communicator> start_job(int rank, int size, const RendezvousPoint& point,
                                        const Settings& settings);

}  // namespace isograd

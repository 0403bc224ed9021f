#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>

#include "base/settings.h"
#include "job/rendezvous.h"

namespace isograd {

class Communicator;

/// Collective. Meets the other ranks at `point`, checks that all have the same settings, sets up
/// shared memory, and returns the communicator of all ranks.
std::shared_ptr<Communicator> start_job(int rank, int size, const RendezvousPoint& point,
                                        const Settings& settings);
/// The same for ranks that `meet` connects. It returns this rank's monitor, and is not called in a
/// world of one.
std::shared_ptr<Communicator> start_job(int rank, int size,
                                        c10::function_ref<std::shared_ptr<Monitor>()> meet,
                                        const Settings& settings);

}  // namespace isograd

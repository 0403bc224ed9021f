#pragma once

#include <memory>

#include "comm/p2p_transport.h"
#include "comm/shm/segment.h"
#include "comm/transport.h"

namespace isograd {

/// Reduces in rank order, so its results depend on neither the size of a call nor its chunks.
std::unique_ptr<Transport> make_shm_transport(std::shared_ptr<ShmSegment> segment);

std::unique_ptr<P2PTransport> make_shm_p2p(std::shared_ptr<ShmSegment> segment);

}  // namespace isograd

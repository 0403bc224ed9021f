#pragma once

#include <memory>

#include "comm/c10d/gloo.h"
#include "comm/shm/host.h"

namespace isograd {

/// Collective. A transport that uses shared memory within each host, and Gloo between one rank of
/// each. `gloo` spans all of `info`. Returns null on all ranks unless there are several hosts, one
/// of them has several ranks, and shared memory works on all.
std::unique_ptr<Transport> make_layered_transport(const std::shared_ptr<const GroupInfo>& info,
                                                  std::shared_ptr<GlooGroup> gloo,
                                                  const std::shared_ptr<ShmHost>& host,
                                                  std::size_t chunk_bytes);

}  // namespace isograd

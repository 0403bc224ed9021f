#pragma once

#include <memory>

#include "comm/c10d/gloo.h"
#include "comm/shm/host.h"

namespace isograd {

/// Collective. A transport that uses shared memory within each host, and Gloo between one rank of
/// each. `gloo` spans all of `info`. Null on all ranks if no host has two, or if one cannot share.
std::unique_ptr<Transport> make_layered_transport(const std::shared_ptr<const GroupInfo>& info,
                                                  std::shared_ptr<GlooGroup> gloo,
                                                  const std::shared_ptr<ShmHost>& host,
                                                  std::size_t chunk_bytes);

}  // namespace isograd

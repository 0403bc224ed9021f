#pragma once

#include <memory>

#include "comm/job_context.h"
#include "comm/p2p_transport.h"
#include "comm/transport.h"

namespace isograd {

/// What carries a group's CPU tensors.
struct HostTransports {
  std::unique_ptr<Transport> collectives;
  std::unique_ptr<P2PTransport> p2p;
};

/// Collective. Connects the ranks by the first of these that works and that the settings allow:
/// shared memory alone, shared memory within hosts and Gloo between them, or Gloo alone.
HostTransports select_transports(const JobContext& context,
                                 const std::shared_ptr<const GroupInfo>& info);

}  // namespace isograd

#pragma once

#include <functional>
#include <memory>
#include <string>

#include "base/deadline.h"
#include "job/monitor.h"
#include "job/placement.h"
#include "job/store.h"

namespace isograd {

/// The store in which rank 0 tells the other ranks how to reach it.
struct RendezvousPoint {
  /// Connects to the store, or serves it. May be called many times.
  std::function<StorePtr(const Deadline&)> open;
  /// Run by rank 0 after it has dropped the store.
  std::function<void()> clean_up;
  /// May be null. Is called again and again while this rank waits for others, and may throw.
  std::function<void(const BoundedStore&)> while_waiting;
  /// May be null. Is called if the store fails, and may throw in place of the `PeerError`.
  std::function<void()> on_store_failure;
  /// For messages: what it is called, and what to do if ranks do not come.
  std::string name;
  std::string advice = "Start every rank with that address, or raise ISOGRAD_TIMEOUT.";
};

RendezvousPoint rendezvous_point(const Placement& placement);
/// Whether this process serves the store in which the ranks meet.
bool serves_store(const Placement& placement);

/// Whether a store that is known as `host` can be reached only from its own host.
bool means_loopback(const std::string& host);
/// The narrowest address at which all ranks reach a store that they know as `host`.
std::string serving_address(const std::string& host, const Deadline& deadline);
/// This host's address on the way to the first of `hosts` that does not lead to loopback.
std::string public_address_toward(const std::vector<std::string>& hosts);

/// Connects this rank's monitor to rank 0's. Collective.
///
/// The store holds one key, with rank 0's address and a token, and only until all ranks have
/// attached. No rank returns before that key, and a store that rank 0 serves, are gone, so the
/// address can be used again at once. A key that an earlier job has left leads nowhere, and is read
/// again until rank 0 replaces it. All sockets listen on loopback until a rank of another host
/// turns up.
std::unique_ptr<Monitor> rendezvous(int rank, int size, const RendezvousPoint& point,
                                    const Deadline& deadline);

}  // namespace isograd

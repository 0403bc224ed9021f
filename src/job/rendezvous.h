#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "base/deadline.h"
#include "job/monitor.h"
#include "job/placement.h"
#include "job/store.h"

namespace isograd {

/// Where the ranks find rank 0.
struct RendezvousPoint {
  /// May be called many times.
  std::function<StorePtr(const Deadline&)> open;
  /// Run by rank 0 after it has dropped the store.
  std::function<void()> clean_up;
  /// The store's host, if it has one. The route to it gives a rank its public address.
  std::optional<std::string> host;
  /// For messages.
  std::string name;
};

RendezvousPoint rendezvous_point(const Placement& placement);

/// Connects this rank's monitor to rank 0's. Collective.
///
/// The store holds one key, rank 0's contact record, and only until all ranks have attached. Nobody
/// gets further before that key and a store served by rank 0 are gone, so the address can be used
/// again at once. A stale contact record leads nowhere, and is read again until rank 0 replaces it.
/// All sockets listen on loopback until a rank of another host turns up.
std::unique_ptr<Monitor> rendezvous(int rank, int size, const RendezvousPoint& point,
                                    const Deadline& deadline);

}  // namespace isograd

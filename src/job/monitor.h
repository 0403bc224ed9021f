#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "job/deadlock.h"
#include "job/status.h"

namespace isograd {

struct Endpoint {
  std::string address;
  std::uint16_t port = 0;
};

/// A rank's end of the job's control plane. Thread-safe.
///
/// Each rank has a link to the hub, which is the lowest rank that has not gone. The hub passes on
/// failures and departures, completes exchanges and looks for deadlocks.
class Monitor {
 public:
  /// Listens on `address`. Only peers that know `token` are heard.
  Monitor(int rank, int size, std::string token, const std::string& address);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor();

  [[nodiscard]] Endpoint endpoint() const;
  [[nodiscard]] const Status& status() const;

  /// Dials rank 0. The result says whether it belongs to this job and has let this rank in.
  std::future<bool> attach(const Endpoint& hub);
  /// For rank 0 at start-up: the ranks that have not attached.
  std::vector<int> unattached();
  /// Ends start-up. With these endpoints, by rank, the next rank takes over when the hub goes.
  void set_roster(std::vector<Endpoint> endpoints);

  /// Yields every member's value, in the order of `members`, once all have given one for `key`.
  std::future<std::vector<std::string>> exchange(std::string key, std::vector<int> members,
                                                 std::string value);
  /// Records the failure if it is the first, and has it on its way to all ranks on return.
  void fail(const Failure& failure);
  /// Says what this rank is blocked in, or that it no longer is.
  void report(std::optional<Blockage> blockage);
  /// Tells the others that this rank goes of its own accord, and stops. Idempotent.
  void leave();

 private:
  class Protocol;
  std::unique_ptr<Protocol> protocol_;
};

}  // namespace isograd

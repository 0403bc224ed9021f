#pragma once

#include <cstdint>
#include <functional>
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

/// The latest call of a rank that keeps others waiting, for the warning about it.
struct LastCall {
  /// As in "its last call was all_reduce, 62 s ago".
  std::string description;
  /// Changes with each call.
  std::uint64_t serial = 0;
};

/// What a monitor needs once start-up has ended.
struct Roster {
  /// By rank. They let the next rank take over when the coordinator goes.
  std::vector<Endpoint> endpoints;
  std::vector<std::string> hosts;
  Milliseconds peer_timeout{};
  /// This rank's latest call, or nothing if it has already started the call that `waiter` is
  /// waiting for. Runs on the monitor's thread.
  std::function<std::optional<LastCall>(const WaitTarget&, int waiter)> last_call_if_behind;
};

/// One rank's part of the job's control plane: a thread with TCP links, which carry no tensors.
/// Thread-safe.
///
/// Each rank has a link to the coordinator, which is the lowest rank that has not gone. The
/// coordinator passes on failures and departures, completes exchanges, and looks for deadlocks and
/// for late or silent ranks.
class Monitor {
 public:
  /// The most ranks to which one rank sends the result of an exchange. Larger exchanges are relayed
  /// down a tree.
  static constexpr std::size_t kFanOut = 8;

  /// Listens on `address`. Only peers that know `token` are heard.
  Monitor(int rank, int size, std::string token, const std::string& address);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor();

  [[nodiscard]] Endpoint endpoint() const;
  [[nodiscard]] const Status& status() const;

  /// Connects to rank 0. The result says whether that process belongs to this job and has accepted
  /// this rank.
  std::future<bool> attach(const Endpoint& coordinator);
  /// For rank 0 at start-up: the ranks that have not attached.
  std::vector<int> unattached();
  /// Ends start-up, and begins the heartbeats.
  void begin(Roster roster);

  /// Yields every member's value, in the order of `members`, once all have given one for `key`.
  std::future<std::vector<std::string>> exchange(std::string key, std::vector<int> members,
                                                 std::string value);
  /// Records the failure if it is the first. On return it has been sent towards all ranks.
  void fail(const Failure& failure);
  /// As `fail`, but does not wait for the sending. Returns whether it is the first failure.
  bool start_failing(const Failure& failure);
  /// Says what this rank is blocked in, or that it no longer is.
  void report(std::optional<BlockedThread> blocked_thread);
  /// Has all ranks print who is keeping a call waiting.
  void report_overdue(WaitTarget target, double seconds);
  /// Has every rank print `warning`, unless a warning with the same `key` has been printed.
  void announce(std::string key, std::string warning);
  /// The bytes that it has sent and received.
  [[nodiscard]] std::uint64_t traffic() const;
  /// Tells the others that this rank goes of its own accord, and stops. Idempotent.
  void leave();

 private:
  class Protocol;
  std::unique_ptr<Protocol> protocol_;
};

}  // namespace isograd

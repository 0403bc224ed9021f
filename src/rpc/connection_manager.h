#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/deadline.h"
#include "rpc/frame.h"

namespace isograd::rpc {

/// Where a worker listens.
struct WorkerAddress {
  /// Equal for workers that can share Unix sockets.
  std::string host_identity;
  /// In the abstract namespace, which leaves no file behind.
  std::string socket_name;
  /// Numeric. With port 0 there is no TCP.
  std::string ip;
  std::uint16_t port = 0;
};

/// A worker's connections, served by one thread. Thread-safe.
///
/// A connection carries frames one way, and is dialled for the first of them. Nothing is read from
/// it before both ends have proved that they know the key.
class ConnectionManager {
 public:
  /// These run on its thread, and must not block.
  struct Callbacks {
    /// If it throws, the sender is lost.
    std::function<void(int from, Frame frame)> frame;
    /// Once for a worker, after all of its frames.
    std::function<void(int worker, const std::string& cause)> lost;
    std::function<void()> tick;
  };
  static constexpr Milliseconds kTick{20};

  /// Listens, on `ip` too if there is one, but lets connections wait until `serve`.
  explicit ConnectionManager(const std::optional<std::string>& ip);
  ConnectionManager(const ConnectionManager&) = delete;
  ConnectionManager& operator=(const ConnectionManager&) = delete;
  ~ConnectionManager();

  [[nodiscard]] const WorkerAddress& address() const;
  /// Must come before all that follows.
  void set_workers(int self, std::vector<WorkerAddress> workers, std::string key);
  void serve(Callbacks callbacks);

  /// As `FrameSender::send`. A frame for a lost worker is dropped.
  void send(int to, const OutgoingFrame& frame);
  [[nodiscard]] std::size_t backlog_bytes(int to) const;
  /// Loses `worker`, once what it has sent has had time to arrive. For a handler alone.
  void drop_worker(int worker, const std::string& cause);

  /// Waits for at most `limit` for the backlogs to leave. Then ends the thread and all connections.
  void stop(Milliseconds limit);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace isograd::rpc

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
  /// Equal for workers that can reach each other over Unix sockets.
  std::string host_identity;
  /// The Unix socket's name in the abstract namespace, which leaves no file behind.
  std::string socket_name;
  /// A numeric address. `port` is 0 if the worker does not listen on TCP.
  std::string ip;
  std::uint16_t port = 0;
};

/// A worker's connections to the others, served by one thread. Thread-safe.
///
/// A connection carries frames in one direction, and the sender opens it for its first frame. No
/// frame is sent or read before the handshake of handshake.h has succeeded.
class ConnectionManager {
 public:
  /// These run on the connections' thread, and must not block.
  struct Callbacks {
    /// Called for each frame. If it throws, the sender counts as lost.
    std::function<void(int from, Frame frame)> frame;
    /// Called once for a worker that is lost, after all of its frames.
    std::function<void(int worker, const std::string& cause)> lost;
    /// Called every `kTick`.
    std::function<void()> tick;
  };
  static constexpr Milliseconds kTick{20};

  /// Listens on a Unix socket, and on TCP too if `ip` is given. Connections wait until `serve`.
  explicit ConnectionManager(const std::optional<std::string>& ip);
  ConnectionManager(const ConnectionManager&) = delete;
  ConnectionManager& operator=(const ConnectionManager&) = delete;
  ~ConnectionManager();

  [[nodiscard]] const WorkerAddress& address() const;
  /// Gives every worker's address and the handshake's key. Call it before the functions below.
  void set_workers(int self, std::vector<WorkerAddress> workers, std::string key);
  void serve(Callbacks callbacks);

  /// Never waits for a slow peer: see `FrameSender`. A frame for a lost worker is dropped.
  void send(int to, const OutgoingFrame& frame);
  [[nodiscard]] std::size_t backlog_bytes(int to) const;
  /// Declares `worker` lost, once the frames that it has sent have had time to arrive. Call it only
  /// from a callback.
  void drop_worker(int worker, const std::string& cause);

  /// Waits for at most `limit` for the backlogs to leave. Then ends the thread and all connections.
  void stop(Milliseconds limit);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace isograd::rpc

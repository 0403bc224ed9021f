#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "base/deadline.h"

namespace isograd {

using LinkId = std::uint64_t;

/// TCP connections that carry whole messages, served by one thread.
///
/// Handlers and posted actions run on that thread, and only it may call the last four functions.
/// Until `trust` is called, an accepted link may send only short messages, and is closed after a
/// few seconds.
class Links {
 public:
  struct Handlers {
    std::function<void(LinkId, const std::string&)> message;
    /// The link broke, or could not be made. Not called after `close`.
    std::function<void(LinkId)> lost;
    /// May be null. Comes before `lost` if the host has answered that nothing listens at the port.
    std::function<void(LinkId)> refused;
  };

  /// Listens on a free port of the numeric `address`.
  Links(const std::string& address, Handlers handlers);
  Links(const Links&) = delete;
  Links& operator=(const Links&) = delete;
  ~Links();

  [[nodiscard]] std::uint16_t port() const;
  /// The bytes of all messages, sent and received.
  [[nodiscard]] std::uint64_t traffic() const;
  void post(std::function<void()> action, Milliseconds delay = {});
  /// Waits until the actions posted so far have run and all messages have left, or for `limit`.
  /// Not for the links' thread.
  void flush(Milliseconds limit);
  /// Ends the thread. No handler runs afterwards.
  void stop();

  // For the links' thread alone.
  LinkId dial(const std::string& address, std::uint16_t port);
  void send(LinkId id, const std::string& message);
  void trust(LinkId id);
  void close(LinkId id);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace isograd

#pragma once

// How distributed autograd follows calls, without this folder knowing of it.

#include <functional>
#include <memory>
#include <vector>

#include "rpc/message.h"

namespace isograd::rpc {

class Agent;

/// Goes with a call: from the caller's thread to the function's, and to the future's callbacks.
class Trace {
 public:
  virtual ~Trace() = default;
  /// For a request or a result that is sure to be sent. Must not throw.
  virtual Tag sent(Kind kind, int to, const std::vector<at::Tensor>& tensors) = 0;
  /// For the tensors of a message with `tag`, before anything else sees them.
  virtual void received(int from, const Tag& tag, const std::vector<at::Tensor>& tensors) = 0;
};

using TracePtr = std::shared_ptr<Trace>;

/// Makes `trace`, which may be null, the calling thread's while it lives.
class TraceScope {
 public:
  explicit TraceScope(TracePtr trace) : outer_(std::exchange(current(), std::move(trace))) {}
  TraceScope(const TraceScope&) = delete;
  TraceScope& operator=(const TraceScope&) = delete;
  ~TraceScope() { current() = std::move(outer_); }

  static TracePtr& current();

 private:
  TracePtr outer_;
};

class Service {
 public:
  virtual ~Service() = default;
  /// Once for each request that has a context in its tag.
  virtual TracePtr join(int from, const Tag& tag) = 0;
  virtual void lose(int worker) = 0;
  /// Ends its waits and drops its state, for good.
  virtual void stop() = 0;
};

/// Has every agent make its service before any worker serves. For a static initialiser.
void register_service(std::function<std::unique_ptr<Service>(Agent&)> make);

}  // namespace isograd::rpc

#pragma once

// The interfaces through which distributed autograd sees calls, so that this folder need not
// include it.

#include <functional>
#include <memory>
#include <vector>

#include "rpc/message.h"

namespace isograd::rpc {

class Agent;

/// Sees the tensors that are sent and received in one autograd context. The current observer goes
/// with a call: from the caller's thread to the function's, and to the future's callbacks.
class CallObserver {
 public:
  virtual ~CallObserver() = default;
  /// Called for a request or an answer that is sure to be sent. Returns its tag. Must not throw.
  virtual AutogradTag sent(MessageKind kind, int to, const std::vector<at::Tensor>& tensors) = 0;
  /// Called with the tensors of a received message, before anything else sees them.
  virtual void received(int from, const AutogradTag& tag,
                        const std::vector<at::Tensor>& tensors) = 0;
};

using CallObserverPtr = std::shared_ptr<CallObserver>;

/// Makes `observer`, which may be null, the calling thread's current one while the scope lives.
class ObserverScope {
 public:
  explicit ObserverScope(CallObserverPtr observer)
      : outer_(std::exchange(current(), std::move(observer))) {}
  ObserverScope(const ObserverScope&) = delete;
  ObserverScope& operator=(const ObserverScope&) = delete;
  ~ObserverScope() { current() = std::move(outer_); }

  static CallObserverPtr& current();

 private:
  CallObserverPtr outer_;
};

/// Distributed autograd's state on one worker. The agent owns it.
class AutogradService {
 public:
  virtual ~AutogradService() = default;
  /// Called once for each request that was sent in a context. Returns that context's observer.
  virtual CallObserverPtr join(int from, const AutogradTag& tag) = 0;
  /// Called when `worker` has died or left.
  virtual void lose(int worker) = 0;
  /// Called at shutdown. Ends the service's waits and drops its state.
  virtual void stop() = 0;
};

/// Sets how each agent makes its service, which it does before any worker serves a call. Call it
/// from a static initialiser.
void register_service(std::function<std::unique_ptr<AutogradService>(Agent&)> make);

}  // namespace isograd::rpc

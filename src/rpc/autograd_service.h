#pragma once

// How distributed autograd follows calls, without this folder knowing of it.

#include <functional>
#include <memory>
#include <vector>

#include "rpc/message.h"

namespace isograd::rpc {

class Agent;

/// Goes with a call: from the caller's thread to the function's, and to the future's callbacks.
class CallObserver {
 public:
  virtual ~CallObserver() = default;
  /// For a request or a result that is sure to be sent. Must not throw.
  virtual AutogradTag sent(MessageKind kind, int to, const std::vector<at::Tensor>& tensors) = 0;
  /// For the tensors of a message with `tag`, before anything else sees them.
  virtual void received(int from, const AutogradTag& tag,
                        const std::vector<at::Tensor>& tensors) = 0;
};

using CallObserverPtr = std::shared_ptr<CallObserver>;

/// Makes `observer`, which may be null, the calling thread's while it lives.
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

class AutogradService {
 public:
  virtual ~AutogradService() = default;
  /// Once for each request that has a context in its tag.
  virtual CallObserverPtr join(int from, const AutogradTag& tag) = 0;
  virtual void lose(int worker) = 0;
  /// Ends its waits and drops its state, for good.
  virtual void stop() = 0;
};

/// Has every agent make its service before any worker serves. For a static initialiser.
void register_service(std::function<std::unique_ptr<AutogradService>(Agent&)> make);

}  // namespace isograd::rpc

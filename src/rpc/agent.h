#pragma once

#include <isograd/rpc.h>

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/process.h"
#include "comm/communicator.h"
#include "rpc/autograd_service.h"
#include "rpc/connection_manager.h"
#include "rpc/functions.h"
#include "rpc/pending_calls.h"
#include "rpc/references.h"
#include "rpc/termination_detector.h"
#include "rpc/thread_pool.h"

namespace isograd::rpc {

/// A number that no worker has given out before. It is positive, also as a signed one.
std::uint64_t unique_id(int worker);
int maker_of(std::uint64_t id);

struct CallRequest {
  int to = 0;
  std::string function;
  std::optional<Milliseconds> timeout;
  /// What messages call it, if not `function`.
  std::string title;
};

/// One worker, from `init_rpc` to `shutdown`: it makes calls and serves them. Thread-safe.
class Agent : public std::enable_shared_from_this<Agent> {
 public:
  /// Local. `connections` must have been introduced. Throws a `UsageError` for a bad device map.
  Agent(std::shared_ptr<Communicator> comm, std::vector<std::string> names,
        std::unique_ptr<ConnectionManager> connections, const Options& options);

  /// Adds one of the library's own functions, whose first parameter is the caller. Before `serve`.
  template <typename Function>
  void define(const std::string& name, Function function) {
    builtins_.emplace(name, detail::untyped(std::function(std::move(function))));
  }
  void add_service(std::unique_ptr<AutogradService> service) { service_ = std::move(service); }
  void serve();
  /// As `TerminationDetector::await`.
  void await_termination(Milliseconds timeout) { termination_.await(timeout); }
  /// As an abrupt `shutdown`. Once, for one that has served.
  void stop();

  [[nodiscard]] int self() const { return self_; }
  [[nodiscard]] int size() const { return static_cast<int>(names_.size()); }
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  /// As in `worker "server" (rank 1)`.
  [[nodiscard]] std::string label(int worker) const;
  [[nodiscard]] bool is_lost(int worker) { return calls_.is_lost(worker); }
  [[nodiscard]] Milliseconds timeout() const { return timeout_; }
  [[nodiscard]] Deadline deadline(std::optional<Milliseconds> timeout) const;
  [[nodiscard]] References& references() { return references_; }
  [[nodiscard]] AutogradService& service() { return *service_; }
  [[nodiscard]] bool is_idle();
  [[nodiscard]] std::uint64_t activity() const { return calls_.activity(); }

  /// As `rpc_sync`, `rpc_async` and `remote`.
  c10::IValue call(const CallRequest& request, const Values& arguments);
  FuturePtr start(const CallRequest& request, const Values& arguments, std::uint64_t owner = 0);
  ReferencePtr create(const CallRequest& request, const Values& arguments);
  /// Calls one of the library's own functions, with no answer and no trace.
  void notify(int to, const std::string& function, const Values& arguments);
  /// Runs `task`, which must not throw, on a thread that no user's function can hold up.
  void post(std::function<void()> task) { internal_pool_.post(1, std::move(task)); }

 private:
  /// What is kept of a request while its function runs.
  struct IncomingCall {
    int caller = 0;
    MessageHeader header;
    CallObserverPtr observer;
    /// Null unless the result stays here.
    ReferencePtr owner;
  };

  /// Returns as `PendingCalls::open` does.
  std::uint64_t send_request(const CallRequest& request, const Values& arguments,
                             std::uint64_t owner, const CallObserverPtr& observer,
                             PendingCalls::OnDone on_done);
  void send(int to, MessageHeader header, MessageWriter& message, const CallObserverPtr& observer);
  Values read_values(int from, MessageReader& reader, const CallObserverPtr& observer,
                     const DeviceMap& devices);
  c10::IValue read_answer(int from, Frame& frame, const CallObserverPtr& observer);

  void on_frame(int from, Frame frame);
  void on_loss(int worker, const std::string& cause);
  void on_tick();
  void run(int caller, Frame& frame);
  void finish(const IncomingCall& incoming, const c10::IValue& result, std::exception_ptr error);

  std::shared_ptr<Communicator> comm_;
  const int self_;
  const std::vector<std::string> names_;
  const Milliseconds timeout_;
  /// By worker: for the arguments that go to it, and for the results that come from it.
  std::vector<DeviceMap> devices_there_;
  std::vector<DeviceMap> devices_back_;
  std::map<std::string, FunctionBody, std::less<>> builtins_;
  const std::unique_ptr<ConnectionManager> connections_;
  PendingCalls calls_;
  References references_{*this};
  TerminationDetector termination_{*this};
  std::unique_ptr<AutogradService> service_;
  /// For users' functions, and for all else that must not run on the switchboard's thread.
  ThreadPool user_pool_;
  ThreadPool internal_pool_;
};

}  // namespace isograd::rpc

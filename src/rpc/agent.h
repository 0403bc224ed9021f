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

/// An id for a reference, a context or a pass that no worker has given out before. It contains the
/// rank `worker`, and is positive even as a signed integer.
std::uint64_t unique_id(int worker);
/// The worker that gave out `id`.
int maker_of(std::uint64_t id);

/// Which function to call, on which worker.
struct CallRequest {
  int to = 0;
  std::string function;
  std::optional<Milliseconds> timeout;
  /// The call's name in error messages and in the timeline. Empty means `function`.
  std::string title;
};

/// This process's RPC worker, from `init_rpc` to `shutdown`. It makes calls and serves them.
/// Thread-safe.
class Agent : public std::enable_shared_from_this<Agent> {
 public:
  /// Local. `connections` must know the workers already (`set_workers`). Throws a `UsageError` for
  /// a bad device map.
  Agent(std::shared_ptr<Communicator> comm, std::vector<std::string> names,
        std::unique_ptr<ConnectionManager> connections, const Options& options);

  /// Registers a built-in function: one of the library's own, such as those that count references.
  /// Its first parameter is the caller's rank. Only before `serve`.
  template <typename Function>
  void define(const std::string& name, Function function) {
    builtins_.emplace(name, detail::untyped(std::function(std::move(function))));
  }
  void add_service(std::unique_ptr<AutogradService> service) { service_ = std::move(service); }
  /// Starts to accept connections and to run the calls that arrive.
  void serve();
  /// Blocks until all living workers are shutting down and no call is left.
  void await_termination(Milliseconds timeout) { termination_.await(timeout); }
  /// Fails the pending calls, and ends the connections and threads, without waiting for other
  /// workers. Call it once, and only after `serve`.
  void stop();

  [[nodiscard]] int self() const { return self_; }
  [[nodiscard]] int size() const { return static_cast<int>(names_.size()); }
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  /// How error messages name a worker, as in `worker "server" (rank 1)`.
  [[nodiscard]] std::string label(int worker) const;
  [[nodiscard]] bool is_lost(int worker) { return calls_.is_lost(worker); }
  /// Throws an `Error` unless a worker can have given out `id`. For ids that come in messages.
  void check_id(std::uint64_t id) const;
  [[nodiscard]] Milliseconds timeout() const { return timeout_; }
  [[nodiscard]] bool has_device_map(int worker) const { return !devices_there_.at(worker).empty(); }
  [[nodiscard]] Deadline deadline(std::optional<Milliseconds> timeout) const;
  [[nodiscard]] References& references() { return references_; }
  [[nodiscard]] AutogradService& service() { return *service_; }
  [[nodiscard]] bool is_idle();
  [[nodiscard]] std::uint64_t activity() const { return calls_.activity(); }

  /// These implement `rpc_sync`, `rpc_async` and `remote`. A nonzero `owner` is the id of the
  /// reference under which the callee keeps the result.
  c10::IValue call(const CallRequest& request, const Values& arguments);
  FuturePtr start(const CallRequest& request, const Values& arguments, std::uint64_t owner = 0);
  ReferencePtr create(const CallRequest& request, const Values& arguments);
  /// Calls a built-in function one way: no answer comes, and distributed autograd does not see it.
  void notify(int to, const std::string& function, const Values& arguments);
  /// Runs `task`, which must not throw, in the internal pool, where no user's function can delay
  /// it.
  void post(std::function<void()> task) { internal_pool_.post(1, std::move(task)); }

 private:
  /// What is needed to answer a request once its function has ended.
  struct IncomingCall {
    int caller = 0;
    MessageHeader header;
    bool is_builtin = false;
    CallObserverPtr observer;
    /// For `remote`, the reference that keeps the result on this worker. Otherwise null.
    ReferencePtr owner;
  };

  /// Returns the call's number, or zero if the callee is lost and `on_done` has had that error.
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
  /// The device maps by worker: for the arguments that go to it, and for the results that come
  /// back.
  std::vector<DeviceMap> devices_there_;
  std::vector<DeviceMap> devices_back_;
  std::map<std::string, FunctionBody, std::less<>> builtins_;
  const std::unique_ptr<ConnectionManager> connections_;
  PendingCalls calls_;
  References references_{*this};
  TerminationDetector termination_{*this};
  std::unique_ptr<AutogradService> service_;
  /// The first pool runs users' functions. The second runs built-in functions, futures' callbacks
  /// and whatever else must not run on the connections' thread.
  ThreadPool user_pool_;
  ThreadPool internal_pool_;
};

}  // namespace isograd::rpc

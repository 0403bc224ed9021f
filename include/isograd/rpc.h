#pragma once

// Remote procedure calls between named workers, modelled on torch.distributed.rpc. Everything here
// is thread-safe. See docs/rpc.md.

#include <isograd/detail/rpc_values.h>
#include <isograd/error.h>
#include <isograd/group.h>

#include <chrono>
#include <exception>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>

namespace isograd::rpc {

/// A function threw on another worker. The message gives the type, the text and the worker.
class RemoteError : public Error {
 public:
  RemoteError(std::string worker, std::string type, std::string text);

  [[nodiscard]] const std::string& worker() const { return worker_; }
  /// Such as "std::out_of_range".
  [[nodiscard]] const std::string& type() const { return type_; }
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string worker_;
  std::string type_;
  std::string text_;
};

using Timeout = std::chrono::milliseconds;
inline constexpr Timeout kNoTimeout = Timeout::max();

struct Options {
  /// How many called functions run at once on this worker. A function stops counting once it makes
  /// a call or waits for one, so nested calls cannot exhaust the threads.
  int num_worker_threads = 16;
  /// The timeout of calls that do not give their own.
  Timeout rpc_timeout = std::chrono::seconds(60);
  /// For each callee's name, a map from this worker's devices to the callee's, which says where
  /// tensors arrive. Results are mapped back. A tensor on a device that is not in the map arrives
  /// on the callee's device of the same name.
  std::map<std::string, std::unordered_map<at::Device, at::Device>> device_maps;
};

/// Makes this process the worker `name`. Collective over `group`, and blocking: no worker serves a
/// call before all are ready. A process is one worker at a time.
void init_rpc(const std::string& name, const Group& group, const Options& options = {});

struct ShutdownOptions {
  /// Whether to go on serving until all living workers have called `shutdown` and no call is left.
  bool graceful = true;
  Timeout timeout = kNoTimeout;
};

/// Ends this worker. After the graceful wait, if any, it fails the pending calls, waits for the
/// functions that are running, and frees the values that it owns. It does so even if the graceful
/// wait throws. `init_rpc` can then be called again.
void shutdown(const ShutdownOptions& options = {});

struct WorkerInfo {
  std::string name;
  /// Its rank in the group.
  int id = 0;

  bool operator==(const WorkerInfo&) const = default;
};

/// Looks up the worker `name`, or by default this worker.
WorkerInfo get_worker_info(const std::string& name = {});

/// Where a call goes, and how long it may take: `"server"`, `1` or `{"server", 5s}`.
struct To {
  // NOLINTBEGIN(google-explicit-constructor)
  To(int id, std::optional<Timeout> timeout = {}) : id(id), timeout(timeout) {}
  To(const WorkerInfo& worker, std::optional<Timeout> timeout = {}) : To(worker.id, timeout) {}
  To(const std::string& name, std::optional<Timeout> timeout = {});
  To(const char* name, std::optional<Timeout> timeout = {}) : To(std::string(name), timeout) {}
  // NOLINTEND(google-explicit-constructor)

  int id;
  std::optional<Timeout> timeout;
};

namespace detail {

void define(const std::string& name, std::size_t arity, std::function<c10::IValue(Values)> body);
c10::IValue call(const To& to, const std::string& function, const Values& arguments);
FuturePtr start(const To& to, const std::string& function, const Values& arguments);
ReferencePtr create(const To& to, const std::string& function, const Values& arguments);
ReferencePtr own(c10::IValue value);
WorkerInfo owner_of(const Reference& reference);
c10::IValue fetch(const ReferencePtr& reference, std::optional<Timeout> timeout);
c10::IValue local_value(const Reference& reference);
FuturePtr make_future();
c10::IValue await(c10::ivalue::Future& future);

template <typename Function, typename... Arguments>
c10::IValue result_of(Function& function, Arguments&&... arguments) {
  if constexpr (std::is_void_v<std::invoke_result_t<Function&, Arguments...>>) {
    function(std::forward<Arguments>(arguments)...);
    return {};
  } else {
    return Convert::to_value(function(std::forward<Arguments>(arguments)...));
  }
}

template <typename Result, typename... Parameters>
std::function<c10::IValue(Values)> untyped(std::function<Result(Parameters...)> function) {
  return [function = std::move(function)](const Values& values) {
    auto arguments = Convert::from_values<std::tuple<std::decay_t<Parameters>...>>(values);
    return std::apply(
        [&](auto&... each) { return result_of(function, std::forward<Parameters>(each)...); },
        arguments);
  };
}

template <typename Result, typename... Parameters>
void define(const std::string& name, std::function<Result(Parameters...)> function) {
  define(name, sizeof...(Parameters), untyped(std::move(function)));
}

}  // namespace detail

/// A result that is still to come. Copies share it.
template <typename T = void>
class Future {
 public:
  /// A future that the caller completes, once, with `set_result` or `set_exception`. A registered
  /// function may return it, and so answer later without holding a thread.
  Future() : future_(detail::make_future()) {}

  [[nodiscard]] bool done() const { return future_->completed(); }
  /// Blocks. Returns the result, or throws the error.
  T wait() const {  // NOLINT(modernize-use-nodiscard)
    return detail::Convert::from_value<T>(detail::await(*future_));
  }

  /// Calls `callback` with this future once it is done, and returns a future of the callback's
  /// result.
  template <typename Callback>
  auto then(Callback callback) const {
    using Next = Future<std::invoke_result_t<const Callback&, const Future&>>;
    return detail::Convert::adopt<Next>(future_->then(
        [callback = std::move(callback)](c10::ivalue::Future& done) {
          const auto self = detail::Convert::adopt<Future>(detail::FuturePtr::reclaim_copy(&done));
          return detail::result_of(callback, self);
        },
        c10::AnyType::get()));
  }

  void set_result() const
    requires std::is_void_v<T>
  {
    future_->markCompleted();
  }
  template <typename Result>
  void set_result(Result result) const {
    future_->markCompleted(detail::Convert::to_value<T>(std::move(result)));
  }
  void set_exception(std::exception_ptr error) const { future_->setError(std::move(error)); }

 private:
  friend struct detail::Convert;
  Future(detail::Convert /*key*/, detail::FuturePtr future) : future_(std::move(future)) {}

  detail::FuturePtr future_;
};

/// A remote reference to a value on one worker, its owner. The owner frees the value when no worker
/// has an `RRef` to it. An `RRef` can be an argument or a result of a call. If `T` cannot be sent,
/// as a module cannot, only the owner can read the value.
template <typename T>
class RRef {
 public:
  /// Makes this worker the owner of `value`.
  explicit RRef(T value) : reference_(detail::own(detail::Convert::to_value(std::move(value)))) {}

  [[nodiscard]] WorkerInfo owner() const { return detail::owner_of(*reference_); }
  [[nodiscard]] bool is_owner() const { return owner() == get_worker_info(); }
  /// Blocks until the value is there. Returns the value itself on the owner, and a copy elsewhere.
  /// If the call that was to make the value failed, it throws that error.
  [[nodiscard]] T to_here(std::optional<Timeout> timeout = {}) const {
    return detail::Convert::from_value<T>(detail::fetch(reference_, timeout));
  }
  /// Returns the value, once it has been made. Only the owner may call this.
  [[nodiscard]] T local_value() const {
    return detail::Convert::from_value<T>(detail::local_value(*reference_));
  }

 private:
  friend struct detail::Convert;
  RRef(detail::Convert /*key*/, detail::ReferencePtr reference)
      : reference_(std::move(reference)) {}

  detail::ReferencePtr reference_;
};

/// Lets other workers call `function` as `name`, for the life of the process. Register before
/// `init_rpc`, since calls can come as soon as that returns on any worker.
///
/// These travel as arguments and results: bools, integers, floats, strings, tensors and `RRef`s,
/// and `std::optional`, `vector`, `map`, `pair` and `tuple` of those.
template <typename Function>
void register_function(const std::string& name, Function function) {
  detail::define(name, std::function(std::move(function)));
}

/// Runs a registered function on a worker, and returns its result. Throws a `RemoteError` if it
/// throws, a `TimeoutError` if it takes too long and a `PeerError` if the worker has gone. Other
/// calls go on after each of these.
template <typename Result = void, typename... Arguments>
Result rpc_sync(const To& to, const std::string& function, Arguments... arguments) {
  return detail::Convert::from_value<Result>(
      detail::call(to, function, detail::Convert::to_values(std::move(arguments)...)));
}

/// As `rpc_sync`, but returns once the arguments have been read, so they may then be changed. Calls
/// may run in any order.
template <typename Result = void, typename... Arguments>
Future<Result> rpc_async(const To& to, const std::string& function, Arguments... arguments) {
  return detail::Convert::adopt<Future<Result>>(
      detail::start(to, function, detail::Convert::to_values(std::move(arguments)...)));
}

/// As `rpc_async`, but the result stays on the callee, and the caller gets a reference to it.
template <typename Result, typename... Arguments>
RRef<Result> remote(const To& to, const std::string& function, Arguments... arguments) {
  return detail::Convert::adopt<RRef<Result>>(
      detail::create(to, function, detail::Convert::to_values(std::move(arguments)...)));
}

}  // namespace isograd::rpc

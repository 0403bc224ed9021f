#pragma once

// How a context is freed on every worker, although messages are handled in any order:
// 1. A worker creates its share of a context when the first request in that context arrives. It
//    counts the requests that it sends to each worker, and those that it receives from each.
// 2. When the user's `Context` ends, its worker frees its share, and sends a release to each worker
//    that it called, with the number of requests. Those workers do the same in turn.
// 3. A release may overtake requests. So a worker remembers a released context until all counted
//    requests have come, and a late one cannot bring the context back.
//
// A context is also released when the worker that made it is lost.

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "dist_autograd/local_context.h"
#include "rpc/agent.h"

namespace isograd::dist_autograd {

/// The contexts that a worker takes part in. Thread-safe.
class Contexts final : public rpc::AutogradService {
 public:
  explicit Contexts(rpc::Agent& agent);
  static Contexts& of(rpc::Agent& agent) { return static_cast<Contexts&>(agent.service()); }

  /// Starts a new context on this worker.
  std::shared_ptr<LocalContext> open();
  /// `count` is how many requests `from` has made of this worker in the context.
  void release(std::int64_t id, int from, std::int64_t count);

  /// Null if this worker does not have the context, or has released it.
  std::shared_ptr<LocalContext> find(std::int64_t id);
  /// As `find`, but throws a `UsageError` instead of returning null.
  std::shared_ptr<LocalContext> get(std::int64_t id);
  std::size_t count();

  rpc::CallObserverPtr join(int from, const rpc::AutogradTag& tag) override;
  void lose(int worker) override;
  void stop() override;

 private:
  struct ContextEntry {
    std::shared_ptr<LocalContext> local_context;
    bool is_released = false;
    /// By sender: the requests that have arrived, minus those that its releases have counted. Zeros
    /// are removed.
    std::map<int, std::int64_t> balances;
  };

  enum class Release : std::uint8_t { No, Yes };
  std::shared_ptr<LocalContext> update(std::int64_t id, int from, std::int64_t change,
                                       Release release);
  std::map<std::int64_t, ContextEntry> snapshot();

  rpc::Agent& agent_;
  std::mutex mutex_;
  std::map<std::int64_t, ContextEntry> entries_;
};

/// These register their built-in functions with an agent that is starting.
void define_backward(rpc::Agent& agent, Contexts& contexts);
void define_optimizer(rpc::Agent& agent);

}  // namespace isograd::dist_autograd

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "dist_autograd/local_context.h"
#include "rpc/agent.h"

namespace isograd::dist_autograd {

/// The contexts that a worker takes part in. Thread-safe.
///
/// A release goes the way that the requests went, and says how many there were. A worker remembers
/// a released context until that many have come, so a late one cannot bring it back.
class Contexts final : public rpc::AutogradService {
 public:
  explicit Contexts(rpc::Agent& agent);
  static Contexts& of(rpc::Agent& agent) { return static_cast<Contexts&>(agent.service()); }

  std::shared_ptr<LocalContext> open();
  /// `count` is how many requests `from` has made of this worker in the context.
  void release(std::int64_t id, int from, std::int64_t count);

  /// Null if this worker does not have it.
  std::shared_ptr<LocalContext> find(std::int64_t id);
  /// Throws a `UsageError` instead.
  std::shared_ptr<LocalContext> get(std::int64_t id);
  std::size_t count();

  rpc::CallObserverPtr join(int from, const rpc::AutogradTag& tag) override;
  void lose(int worker) override;
  void stop() override;

 private:
  struct ContextEntry {
    std::shared_ptr<LocalContext> local_context;
    bool is_released = false;
    /// By worker, the requests that have come less those that its releases count. No zeros.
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

/// Each adds its functions to an agent that is starting.
void define_backward(rpc::Agent& agent, Contexts& contexts);
void define_optimizer(rpc::Agent& agent);

}  // namespace isograd::dist_autograd

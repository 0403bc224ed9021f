#pragma once

#include <ATen/core/Dict.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "compat/autograd_graph.h"
#include "rpc/autograd_service.h"

namespace isograd::dist_autograd {

class DistributedPass;
class LocalContext;

using Gradients = c10::Dict<at::Tensor, at::Tensor>;

/// The `grad_fn` of the tensors that came in one message.
///
/// Times are those of Lamport's clock: whatever depends on a message, on any worker, has a later
/// time than its arrival. The sender knows the message by the time at which it left.
struct RecvBackward final : BackwardFunction {
  RecvBackward(std::weak_ptr<LocalContext> local_context, int sender, std::int64_t sent_at,
               std::int64_t time)
      : local_context(std::move(local_context)), sender(sender), sent_at(sent_at), time(time) {}

  [[nodiscard]] std::string name() const override { return "isograd::RemoteBackward"; }
  std::vector<at::Tensor> backward(std::vector<at::Tensor> gradients) override;

  const std::weak_ptr<LocalContext> local_context;
  const int sender;
  const std::int64_t sent_at;
  const std::int64_t time;
  /// Set while a pass runs that has reached it.
  std::weak_ptr<DistributedPass> pass;
};

/// One worker's share of a context. Thread-safe.
class LocalContext final : public rpc::CallObserver,
                           public std::enable_shared_from_this<LocalContext> {
 public:
  explicit LocalContext(std::int64_t id) : id_(id) {}

  [[nodiscard]] std::int64_t id() const { return id_; }

  rpc::AutogradTag sent(rpc::MessageKind kind, int to,
                        const std::vector<at::Tensor>& tensors) override;
  void received(int from, const rpc::AutogradTag& tag,
                const std::vector<at::Tensor>& tensors) override;

  /// Where the gradients of the message that left at `time` go.
  GraphEdges sent_edges(std::int64_t time);

  /// The pass `id`, which begins here if it has not. Throws a `UsageError` if another is under way.
  std::shared_ptr<DistributedPass> join_pass(rpc::Agent& agent, std::uint64_t id);
  /// Null if there is none, or if it is not the pass `id`.
  std::shared_ptr<DistributedPass> pass(std::optional<std::uint64_t> id = {});
  void end_pass(std::uint64_t id);

  /// A copy of the table. The tensors are shared.
  Gradients gradients();
  void set_gradients(const Gradients& gradients);

  /// Drops the graph and the gradients, and stops recording. Returns how many requests each worker
  /// was sent in the context, the first time.
  std::map<int, std::int64_t> close();

 private:
  const std::int64_t id_;
  /// No tensor and no node may be destroyed under it.
  std::mutex mutex_;
  std::atomic<bool> closed_{false};
  std::map<int, std::int64_t> requests_;
  std::map<std::int64_t, GraphEdges> sent_edges_;
  std::shared_ptr<DistributedPass> pass_;
  Gradients gradients_;
};

}  // namespace isograd::dist_autograd

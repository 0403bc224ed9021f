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

/// The receive node of one message: the `grad_fn` of the tensors that came in it.
///
/// `sent_at` and `time` are the Lamport times of its sending and its arrival: whatever depends on a
/// message, on any worker, has a later time than its arrival. The sender identifies the message by
/// `sent_at`.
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
  /// The distributed pass that has reached this node, while it runs. Otherwise empty.
  std::weak_ptr<DistributedPass> pass;
};

/// One worker's share of a context: the edges of the tensors that it sent, its leaves' gradients,
/// and the current pass. Thread-safe.
class LocalContext final : public rpc::CallObserver,
                           public std::enable_shared_from_this<LocalContext> {
 public:
  explicit LocalContext(std::int64_t id) : id_(id) {}

  [[nodiscard]] std::int64_t id() const { return id_; }

  rpc::AutogradTag sent(rpc::MessageKind kind, int to,
                        const std::vector<at::Tensor>& tensors) override;
  void received(int from, const rpc::AutogradTag& tag,
                const std::vector<at::Tensor>& tensors) override;

  /// The gradient edges of the tensors in the message that this worker sent at `time`.
  GraphEdges sent_edges(std::int64_t time);

  /// Returns this worker's share of the pass `id`, and creates it if need be. Throws a `UsageError`
  /// if another pass is under way.
  std::shared_ptr<DistributedPass> join_pass(rpc::Agent& agent, std::uint64_t id);
  /// The current pass. Null if there is none, or if `id` is given and names another.
  std::shared_ptr<DistributedPass> pass(std::optional<std::uint64_t> id = {});
  void end_pass(std::uint64_t id);

  /// A copy of the map from leaves to gradients. The tensors are not copied.
  Gradients gradients();
  void set_gradients(const Gradients& gradients);

  /// Drops the graph and the gradients, and stops recording. The first call returns how many
  /// requests this worker sent to each other one in the context, and later calls return nothing.
  std::map<int, std::int64_t> close();

 private:
  const std::int64_t id_;
  /// No tensor or node may be destroyed while this is held, because that may need Python's lock.
  std::mutex mutex_;
  std::atomic<bool> closed_{false};
  std::map<int, std::int64_t> requests_;
  std::map<std::int64_t, GraphEdges> sent_edges_;
  std::shared_ptr<DistributedPass> pass_;
  Gradients gradients_;
};

}  // namespace isograd::dist_autograd

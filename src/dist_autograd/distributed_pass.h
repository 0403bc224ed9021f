#pragma once

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <tuple>
#include <unordered_set>
#include <vector>

#include "compat/autograd_graph.h"
#include "dist_autograd/accumulation.h"
#include "dist_autograd/local_context.h"
#include "rpc/agent.h"

namespace isograd::dist_autograd {

/// A tensor that was sent: by which worker, at what time, and at which place among those of the
/// message that need a gradient.
using SentTensor = std::tuple<int, std::int64_t, std::uint32_t>;

inline constexpr const char* kGradients = "isograd.gradients";

/// One worker's share of a distributed backward pass.
///
/// The workers first explore the graph, so that each knows which of its messages will get
/// gradients. Each then makes one ordinary pass, in which a **gate** waits for each such message's.
/// Extra edges put a gate behind all arrivals of a later time, so no ring of workers can be
/// waiting.
class DistributedPass : public std::enable_shared_from_this<DistributedPass> {
 public:
  DistributedPass(rpc::Agent& agent, std::weak_ptr<LocalContext> local_context, std::uint64_t id)
      : agent_(agent), local_context_(std::move(local_context)), id_(id) {}

  [[nodiscard]] std::uint64_t id() const { return id_; }
  /// The worker that has called `backward`.
  [[nodiscard]] int initiator() const { return rpc::maker_of(id_); }

  /// These return the tensors of other messages that are reached for the first time. One thread at
  /// a time, and before `run`.
  std::vector<SentTensor> explore_roots(const std::vector<at::Tensor>& roots);
  std::vector<SentTensor> explore(const std::vector<SentTensor>& sent);

  /// Blocks until this worker's gradients are in the context.
  void run(bool retain_graph);

  /// The rest is thread-safe.
  void send_back(const RecvBackward& recv_node, const std::vector<at::Tensor>& gradients);
  void deliver(std::int64_t sent_at, std::vector<at::Tensor> gradients);
  /// Makes the gates throw `error`, unless they have an earlier one.
  void abort(std::exception_ptr error);
  /// Throws that first error, if there is one.
  void check();

 private:
  struct SendBackward;

  [[nodiscard]] std::shared_ptr<LocalContext> local_context() const;
  std::vector<SentTensor> walk(GraphEdges edges);
  std::vector<at::Tensor> await_gradients(std::int64_t sent_at);
  std::vector<at::Tensor> differentiate(bool retain_graph);

  rpc::Agent& agent_;
  const std::weak_ptr<LocalContext> local_context_;
  const std::uint64_t id_;

  GraphEdges roots_;
  std::vector<at::Tensor> seeds_;
  std::unordered_set<const void*> visited_;
  std::set<SentTensor> reached_;
  /// By time.
  std::map<std::int64_t, NodePtr> recv_nodes_;
  std::map<std::int64_t, GraphEdges> sent_edges_;
  Accumulation accumulation_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::int64_t, std::vector<at::Tensor>> delivered_;
  std::exception_ptr error_;
};

}  // namespace isograd::dist_autograd

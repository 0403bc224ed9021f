#pragma once

// A distributed backward pass. The worker that calls `backward` is its initiator.
// 1. In forward, a worker that sends tensors keeps their gradient edges, and the receiver gives
//    them a receive node (`RecvBackward`) as their `grad_fn`.
// 2. Exploration: the initiator walks its graph from the roots. At each receive node it asks the
//    sender to walk on from the tensor that was sent, and so on until nothing new is reached. Each
//    worker then knows which of its messages will get gradients.
// 3. Every worker that was reached runs one ordinary pass of the engine. A receive node sends its
//    gradients to the message's sender. There a send node (`SendBackward`) waits for them, and
//    feeds them into the graph.
// 4. Each worker adds its leaves' gradients to the context (`Accumulation`). If one fails, the
//    initiator aborts the pass on all.
//
// A send node blocks its thread, so the order matters. Messages carry Lamport times, and extra
// edges make a send node run only after all of that worker's nodes for later messages. Its
// gradients depend only on later messages, so workers cannot wait for each other in a cycle.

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

/// Identifies a tensor that was sent: the sender, the message's Lamport time, and the tensor's
/// position among those of the message that require grad.
using SentTensor = std::tuple<int, std::int64_t, std::uint32_t>;

inline constexpr const char* kGradients = "isograd.gradients";

/// One worker's share of a distributed backward pass.
class DistributedPass : public std::enable_shared_from_this<DistributedPass> {
 public:
  DistributedPass(rpc::Agent& agent, std::weak_ptr<LocalContext> local_context, std::uint64_t id)
      : agent_(agent), local_context_(std::move(local_context)), id_(id) {}

  [[nodiscard]] std::uint64_t id() const { return id_; }
  /// The worker that has called `backward`.
  [[nodiscard]] int initiator() const { return rpc::maker_of(id_); }

  /// These walk the local graph: from the roots, or from tensors that this worker sent. They return
  /// the received tensors that are reached for the first time. Call them from one thread at a time,
  /// and before `run`.
  std::vector<SentTensor> explore_roots(const std::vector<at::Tensor>& roots);
  std::vector<SentTensor> explore(const std::vector<SentTensor>& sent);

  /// Blocks until this worker's gradients are in the context.
  void run(bool retain_graph);

  /// Sends a receive node's gradients to the message's sender. This and the functions below are
  /// thread-safe.
  void send_back(const RecvBackward& recv_node, const std::vector<at::Tensor>& gradients);
  /// Hands the send node of the message that left at `sent_at` its gradients.
  void deliver(std::int64_t sent_at, std::vector<at::Tensor> gradients);
  /// Makes the send nodes throw `error`, unless the pass has an earlier error.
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
  /// The messages that the pass has reached, received and sent, by their Lamport time here.
  std::map<std::int64_t, NodePtr> recv_nodes_;
  std::map<std::int64_t, GraphEdges> sent_edges_;
  Accumulation accumulation_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::int64_t, std::vector<at::Tensor>> delivered_;
  std::exception_ptr error_;
};

}  // namespace isograd::dist_autograd

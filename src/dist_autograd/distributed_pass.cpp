#include "dist_autograd/distributed_pass.h"

#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>

#include "base/interrupt.h"
#include "base/text.h"
#include "job/wait.h"

namespace isograd::dist_autograd {

/// The node for one message that this worker sent. It waits for that message's gradients, and
/// passes them to the tensors that were sent. Its input and its last edge carry no gradient: they
/// only order it among the other nodes.
struct DistributedPass::SendBackward final : BackwardFunction {
  SendBackward(DistributedPass& pass, std::int64_t sent_at) : pass(pass), sent_at(sent_at) {}

  [[nodiscard]] std::string name() const override { return "isograd::AwaitGradients"; }

  std::vector<at::Tensor> backward(std::vector<at::Tensor> /*token*/) override {
    return pass.await_gradients(sent_at);
  }

  DistributedPass& pass;
  const std::int64_t sent_at;
};

std::shared_ptr<LocalContext> DistributedPass::local_context() const {
  std::shared_ptr<LocalContext> local_context = local_context_.lock();
  if (!local_context) {
    throw UsageError("The context was released during its backward pass.");
  }
  return local_context;
}

std::vector<SentTensor> DistributedPass::explore_roots(const std::vector<at::Tensor>& roots) {
  for (const at::Tensor& root : roots) {
    if (!root.defined() || !root.requires_grad() || root.numel() != 1 || root.is_complex()) {
      throw UsageError(text("Root ", roots_.size(),
                            " of the backward pass must be a real scalar that requires grad."));
    }
    roots_.push_back(gradient_edge_of(root));
    seeds_.push_back(at::ones_like(root));
  }
  return walk(roots_);
}

std::vector<SentTensor> DistributedPass::explore(const std::vector<SentTensor>& sent) {
  GraphEdges starts;
  std::map<std::int64_t, GraphEdges> messages;
  for (const auto& [worker, time, position] : sent) {
    GraphEdges& all = messages[time];
    if (all.empty()) {
      all = local_context()->sent_edges(time);
    }
    sent_edges_[time].resize(all.size());
    starts.push_back(sent_edges_[time].at(position) = all.at(position));
  }
  return walk(std::move(starts));
}

std::vector<SentTensor> DistributedPass::walk(GraphEdges edges) {
  std::vector<SentTensor> found;
  while (!edges.empty()) {
    const GraphEdge edge = std::move(edges.back());
    edges.pop_back();
    if (!edge.node) {
      continue;
    }
    if (const auto* recv_node =
            dynamic_cast<const RecvBackward*>(backward_function_of(edge.node))) {
      if (recv_node->local_context.lock() != local_context()) {
        throw UsageError(text("The backward pass has reached a tensor that came from ",
                              agent_.label(recv_node->sender),
                              " in another context. Detach a tensor that outlives its context."));
      }
      recv_nodes_.emplace(recv_node->time, edge.node);
      if (const SentTensor sent_tensor{recv_node->sender, recv_node->sent_at, edge.input};
          reached_.insert(sent_tensor).second) {
        found.push_back(sent_tensor);
      }
    }
    if (const std::optional<std::string> error = deferred_error_at(edge.node)) {
      throw UsageError(*error);
    }
    if (visited_.insert(edge.node.get()).second) {
      accumulation_.reach(edge.node);
      append_next_edges(edge.node, edges);
    }
  }
  return found;
}

std::vector<at::Tensor> DistributedPass::differentiate(bool retain_graph) {
  const auto unlink = c10::make_scope_exit([this] {
    for (const auto& [time, recv_node] : recv_nodes_) {
      static_cast<RecvBackward&>(*backward_function_of(recv_node)).pass.reset();
      replace_next_edges(recv_node, {});
    }
  });
  // Every send node and receive node gets an edge to the latest send node of an earlier time, which
  // must then wait for it. The chain ends in a node that never runs. The engine runs only the nodes
  // that lead to a wanted gradient, so that end is wanted too.
  const at::Tensor token = at::zeros({});
  const auto make_send_node = [&](std::int64_t time, const GraphEdges& next) {
    // It blocks, so all other work that is ready should go first.
    return make_low_priority_node(std::make_unique<SendBackward>(*this, time), next, token);
  };
  const GraphEdge end = make_send_node(0, {});
  std::map<std::int64_t, GraphEdge> send_nodes{{0, end}};
  for (auto [time, edges] : sent_edges_) {
    edges.push_back(send_nodes.rbegin()->second);
    send_nodes.emplace(time, make_send_node(time, edges));
  }
  for (const auto& [time, recv_node] : recv_nodes_) {
    static_cast<RecvBackward&>(*backward_function_of(recv_node)).pass = weak_from_this();
    replace_next_edges(recv_node, {std::prev(send_nodes.lower_bound(time))->second});
  }
  GraphEdges roots = roots_;
  roots.insert(roots.end(), {send_nodes.rbegin()->second, end});
  std::vector<at::Tensor> seeds = seeds_;
  seeds.insert(seeds.end(), {token, token});
  GraphEdges wanted = accumulation_.leaves();
  wanted.push_back(end);

  std::vector<at::Tensor> gradients = compute_gradients(roots, seeds, wanted, retain_graph);
  gradients.pop_back();
  return gradients;
}

void DistributedPass::run(bool retain_graph) {
  rpc::ThreadPool::release_permit();
  const rpc::ObserverScope unobserved(nullptr);
  std::vector<at::Tensor> gradients;
  try {
    check();
    gradients = differentiate(retain_graph);
  } catch (...) {
    accumulation_.abandon();
    throw;
  }
  accumulation_.add(*local_context(), std::move(gradients));
}

void DistributedPass::send_back(const RecvBackward& recv_node,
                                const std::vector<at::Tensor>& gradients) {
  std::vector<at::Tensor> on_host;
  on_host.reserve(gradients.size());
  for (const at::Tensor& gradient : gradients) {
    on_host.push_back(gradient.defined() ? gradient.detach().cpu() : gradient);
  }
  agent_.notify(recv_node.sender, kGradients,
                rpc::detail::Convert::to_values(local_context()->id(), id_, recv_node.sent_at,
                                                std::move(on_host)));
}

void DistributedPass::deliver(std::int64_t sent_at, std::vector<at::Tensor> gradients) {
  const std::scoped_lock lock(mutex_);
  delivered_.emplace(sent_at, std::move(gradients));
  changed_.notify_all();
}

std::vector<at::Tensor> DistributedPass::await_gradients(std::int64_t sent_at) {
  const Deadline deadline(agent_.timeout());
  std::unique_lock lock(mutex_);
  while (!changed_.wait_for(lock, Wait::kPoll,
                            [&] { return error_ || delivered_.contains(sent_at); })) {
    if (deadline.passed()) {
      throw TimeoutError(text("After ", deadline.seconds(), " s, ", agent_.label(agent_.self()),
                              " had not got the gradients that its backward pass needs. Raise "
                              "rpc_timeout if the pass is that slow."));
    }
    lock.unlock();
    check_interrupt();
    lock.lock();
  }
  if (error_) {
    std::rethrow_exception(error_);
  }
  return std::move(delivered_.extract(sent_at).mapped());
}

void DistributedPass::abort(std::exception_ptr error) {
  const std::scoped_lock lock(mutex_);
  if (!error_) {
    error_ = std::move(error);
    changed_.notify_all();
  }
}

void DistributedPass::check() {
  const std::scoped_lock lock(mutex_);
  if (error_) {
    std::rethrow_exception(error_);
  }
}

}  // namespace isograd::dist_autograd

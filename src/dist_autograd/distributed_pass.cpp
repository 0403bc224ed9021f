#include "dist_autograd/distributed_pass.h"

#include <ATen/ops/ones_like.h>
#include <ATen/ops/zeros.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/functions/basic_ops.h>

#include "base/interrupt.h"
#include "base/text.h"
#include "job/wait.h"

namespace isograd::dist_autograd {

namespace autograd = torch::autograd;

/// Gives the gradients of one message, or of none as the pass's last node. Its last edge, and its
/// input, serve only to order it.
struct DistributedPass::SendBackward final : autograd::Node {
  /// The lowest sequence number lets all work that is ready go first.
  SendBackward(DistributedPass& pass, std::int64_t sent_at, autograd::edge_list edges,
               const at::Tensor& token)
      : Node(0, std::move(edges)), pass(pass), sent_at(sent_at) {
    add_input_metadata(token);
  }

  [[nodiscard]] std::string name() const override { return "isograd::AwaitGradients"; }

  autograd::variable_list apply(autograd::variable_list&& /*token*/) override {
    autograd::variable_list gradients = pass.await_gradients(sent_at);
    gradients.resize(num_outputs());
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      if (const autograd::Edge& edge = next_edge(index);
          edge.is_valid() && gradients[index].defined()) {
        gradients[index] =
            gradients[index].to(edge.function->input_metadata(edge.input_nr).device());
      }
    }
    return gradients;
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
    roots_.push_back(autograd::impl::gradient_edge(root));
    seeds_.push_back(at::ones_like(root));
  }
  return walk(roots_);
}

std::vector<SentTensor> DistributedPass::explore(const std::vector<SentTensor>& sent) {
  autograd::edge_list starts;
  std::map<std::int64_t, autograd::edge_list> messages;
  for (const auto& [worker, time, position] : sent) {
    autograd::edge_list& all = messages[time];
    if (all.empty()) {
      all = local_context()->sent_edges(time);
    }
    sent_edges_[time].resize(all.size());
    starts.push_back(sent_edges_[time].at(position) = all.at(position));
  }
  return walk(std::move(starts));
}

std::vector<SentTensor> DistributedPass::walk(autograd::edge_list edges) {
  std::vector<SentTensor> found;
  while (!edges.empty()) {
    const autograd::Edge edge = std::move(edges.back());
    edges.pop_back();
    if (!edge.is_valid()) {
      continue;
    }
    if (const auto* recv_node = dynamic_cast<const RecvBackward*>(edge.function.get())) {
      if (recv_node->local_context.lock() != local_context()) {
        throw UsageError(text("The backward pass has reached a tensor that came from ",
                              agent_.label(recv_node->sender),
                              " in another context. Detach a tensor that outlives its context."));
      }
      recv_nodes_.emplace(recv_node->time, edge.function);
      if (const SentTensor sent_tensor{recv_node->sender, recv_node->sent_at, edge.input_nr};
          reached_.insert(sent_tensor).second) {
        found.push_back(sent_tensor);
      }
    }
    // It leads to no leaf, so autograd would leave it out.
    if (const auto* refusal = dynamic_cast<const autograd::Error*>(edge.function.get());
        refusal != nullptr && refusal->num_outputs() == 0) {
      throw UsageError(refusal->msg);
    }
    if (visited_.insert(edge.function.get()).second) {
      accumulation_.reach(edge.function);
      edges.insert(edges.end(), edge.function->next_edges().begin(),
                   edge.function->next_edges().end());
    }
  }
  return found;
}

std::vector<at::Tensor> DistributedPass::differentiate(bool retain_graph) {
  const auto unlink = c10::make_scope_exit([this] {
    for (const auto& [time, recv_node] : recv_nodes_) {
      static_cast<RecvBackward&>(*recv_node).pass.reset();
      recv_node->next_edges().clear();
    }
  });
  // From the earliest time on, each arrival and each gate leads to the gate before it. Autograd
  // runs a node only if it leads to something that is asked for, so the end is asked for.
  const at::Tensor token = at::zeros({});
  const autograd::Edge end(make_node<SendBackward>(*this, 0, autograd::edge_list(), token), 0);
  std::map<std::int64_t, autograd::Edge> send_nodes{{0, end}};
  for (auto [time, edges] : sent_edges_) {
    edges.push_back(send_nodes.rbegin()->second);
    send_nodes.emplace(
        time, autograd::Edge(make_node<SendBackward>(*this, time, std::move(edges), token), 0));
  }
  for (const auto& [time, recv_node] : recv_nodes_) {
    static_cast<RecvBackward&>(*recv_node).pass = weak_from_this();
    recv_node->next_edges() = {std::prev(send_nodes.lower_bound(time))->second};
  }
  autograd::edge_list roots = roots_;
  roots.insert(roots.end(), {send_nodes.rbegin()->second, end});
  std::vector<at::Tensor> seeds = seeds_;
  seeds.insert(seeds.end(), {token, token});
  autograd::edge_list wanted = accumulation_.leaves();
  wanted.push_back(end);

  std::vector<at::Tensor> gradients = autograd::Engine::get_default_engine().execute(
      roots, seeds, retain_graph, /*create_graph=*/false, /*accumulate_grad=*/false, wanted);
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

#include "dist_autograd/local_context.h"

#include <algorithm>
#include <utility>

#include "base/text.h"
#include "dist_autograd/distributed_pass.h"

namespace isograd::dist_autograd {
namespace {

/// Advances this process's Lamport clock past `after`, and returns the new time.
std::int64_t next_time(std::int64_t after = 0) {
  static std::atomic<std::int64_t> clock{0};
  std::int64_t now = clock;
  while (!clock.compare_exchange_weak(now, std::max(now, after) + 1)) {
  }
  return std::max(now, after) + 1;
}

}  // namespace

std::vector<at::Tensor> RecvBackward::backward(std::vector<at::Tensor> gradients) {
  const std::shared_ptr<DistributedPass> running = pass.lock();
  if (!running) {
    throw UsageError(
        "backward() has reached a tensor that came from another worker, whose gradient would be "
        "lost. Use dist_autograd's backward, or detach that tensor.");
  }
  running->send_back(*this, gradients);
  return {};
}

rpc::AutogradTag LocalContext::sent(rpc::MessageKind kind, int to,
                                    const std::vector<at::Tensor>& tensors) {
  GraphEdges edges;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.requires_grad()) {
      // If autograd refuses the edge, only a backward pass that needs it fails.
      edges.push_back(gradient_edge_or_error(tensor));
    }
  }
  const std::scoped_lock lock(mutex_);
  if (closed_) {
    return {};
  }
  if (kind == rpc::MessageKind::Request) {
    ++requests_[to];
  }
  const std::int64_t time = next_time();
  if (!edges.empty()) {
    sent_edges_.emplace(time, std::move(edges));
  }
  return {id_, time};
}

void LocalContext::received(int from, const rpc::AutogradTag& tag,
                            const std::vector<at::Tensor>& tensors) {
  const std::int64_t time = next_time(tag.time);
  NodePtr recv_node;
  for (const at::Tensor& tensor : tensors) {
    if (tensor.requires_grad()) {
      if (!recv_node) {
        recv_node = make_backward_node(
            std::make_unique<RecvBackward>(weak_from_this(), from, tag.time, time));
      }
      tensor.set_requires_grad(false);
      set_grad_fn(tensor, recv_node);
    }
  }
}

GraphEdges LocalContext::sent_edges(std::int64_t time) {
  const std::scoped_lock lock(mutex_);
  const auto found = sent_edges_.find(time);
  if (found == sent_edges_.end()) {
    throw UsageError(text("Context ", id_, " has been released on this worker."));
  }
  return found->second;
}

std::shared_ptr<DistributedPass> LocalContext::join_pass(rpc::Agent& agent, std::uint64_t id) {
  std::shared_ptr<DistributedPass> earlier;
  const std::scoped_lock lock(mutex_);
  if (pass_ && pass_->id() == id) {
    return pass_;
  }
  // An initiator's next pass may overtake the message that aborts its previous one, and so replaces
  // that pass. Any other overlap is the user's mistake.
  if (pass_ && (pass_->initiator() == agent.self() || pass_->initiator() != rpc::maker_of(id))) {
    throw UsageError(text("Context ", id_,
                          " has a backward pass under way. Give each of those that run at once a "
                          "context of its own."));
  }
  earlier = std::exchange(pass_, std::make_shared<DistributedPass>(agent, weak_from_this(), id));
  if (earlier) {
    earlier->abort(std::make_exception_ptr(StepAbortedError("A later backward pass has begun.")));
  }
  return pass_;
}

std::shared_ptr<DistributedPass> LocalContext::pass(std::optional<std::uint64_t> id) {
  const std::scoped_lock lock(mutex_);
  return pass_ && id.value_or(pass_->id()) == pass_->id() ? pass_ : nullptr;
}

void LocalContext::end_pass(std::uint64_t id) {
  std::shared_ptr<DistributedPass> ended;
  const std::scoped_lock lock(mutex_);
  if (pass_ && pass_->id() == id) {
    ended.swap(pass_);
  }
}

Gradients LocalContext::gradients() {
  const std::scoped_lock lock(mutex_);
  return gradients_.copy();
}

void LocalContext::set_gradients(const Gradients& gradients) {
  Gradients replaced = gradients;
  const std::scoped_lock lock(mutex_);
  if (!closed_) {
    std::swap(gradients_, replaced);
  }
}

std::map<int, std::int64_t> LocalContext::close() {
  Gradients gradients;
  std::unique_lock lock(mutex_);
  closed_ = true;
  std::swap(gradients, gradients_);
  const auto sent_edges = std::exchange(sent_edges_, {});
  const auto pass = std::exchange(pass_, nullptr);
  auto requests = std::exchange(requests_, {});
  lock.unlock();
  if (pass) {
    pass->abort(std::make_exception_ptr(
        UsageError(text("Context ", id_, " was released during its backward pass."))));
  }
  return requests;
}

}  // namespace isograd::dist_autograd

#pragma once

// Backward passes that follow remote calls. Everything here is thread-safe. See docs/rpc.md.

#include <isograd/rpc.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace isograd {
namespace dist_autograd {

/// While it lives, this thread's calls are recorded, and so are the calls that they make. Each
/// worker that they reach keeps the gradients of this context apart, and frees them with it.
class Context {
 public:
  Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  /// On the thread that made it. Never waits for another worker.
  ~Context();

  /// The same on every worker.
  [[nodiscard]] std::int64_t id() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

struct BackwardOptions {
  bool retain_graph = false;
};

/// Adds the gradients of the scalar `roots` to the context, on each worker that they depend on.
/// Blocks until all have ended. `.grad` stays as it is. One pass at a time in a context.
void backward(std::int64_t context_id, const std::vector<at::Tensor>& roots,
              const BackwardOptions& options = {});

/// The gradient of each of this worker's leaves that has one in the context.
c10::Dict<at::Tensor, at::Tensor> get_gradients(std::int64_t context_id);

}  // namespace dist_autograd

/// Updates parameters on their owners, with one ordinary optimizer on each.
class DistributedOptimizer {
 public:
  /// Blocks. `options` are those of LibTorch's SGD, Adam, AdamW, RMSprop or Adagrad.
  DistributedOptimizer(const std::vector<rpc::RRef<at::Tensor>>& parameters,
                       const torch::optim::OptimizerOptions& options);

  /// Blocks until every owner has applied the gradients of the context. An owner takes one step at
  /// a time, over all distributed optimizers.
  void step(std::int64_t context_id) const;

 private:
  std::vector<rpc::RRef<std::shared_ptr<torch::optim::Optimizer>>> optimizers_;
};

}  // namespace isograd

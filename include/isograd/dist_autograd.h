#pragma once

// Backward passes that follow remote calls. Everything here is thread-safe. See docs/rpc.md.

#include <isograd/rpc.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace isograd {
namespace dist_autograd {

/// A distributed autograd context. While it lives, this thread's RPC calls are recorded for
/// `backward`, and so are the calls that those make. Each worker that they reach keeps this
/// context's gradients apart from `.grad` and from other contexts, and frees them when it ends.
class Context {
 public:
  Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;
  /// Destroy it on the thread that made it. It never waits for another worker.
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

/// Runs backward from the scalar `roots`, through every worker that they depend on, and blocks
/// until all have finished. Each worker adds its leaves' gradients to the context, and `.grad` is
/// left unchanged. A context can run only one pass at a time.
void backward(std::int64_t context_id, const std::vector<at::Tensor>& roots,
              const BackwardOptions& options = {});

/// The gradient of each of this worker's leaves that has one in the context.
c10::Dict<at::Tensor, at::Tensor> get_gradients(std::int64_t context_id);

}  // namespace dist_autograd

/// Updates parameters that live on several workers, with one ordinary optimizer on each owner.
class DistributedOptimizer {
 public:
  /// Blocks until every owner has made its optimizer. `options` are those of LibTorch's SGD, Adam,
  /// AdamW, RMSprop or Adagrad.
  DistributedOptimizer(const std::vector<rpc::RRef<at::Tensor>>& parameters,
                       const torch::optim::OptimizerOptions& options);

  /// Blocks until every owner has applied the gradients of the context. An owner takes one step at
  /// a time, over all distributed optimizers.
  void step(std::int64_t context_id) const;

 private:
  std::vector<rpc::RRef<std::shared_ptr<torch::optim::Optimizer>>> optimizers_;
};

}  // namespace isograd

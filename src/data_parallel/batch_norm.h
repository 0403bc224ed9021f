#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <optional>

namespace isograd {

class Communicator;

/// A batch-normalisation layer's state. Any of the tensors may be undefined.
struct BatchNormState {
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  at::Tensor num_batches_tracked;
  /// Empty for a cumulative average.
  std::optional<double> momentum;
  double eps = 0;
};

/// Collective, and so is its backward. Normalises `input`, of sizes (N, C, ...), by the statistics
/// of all ranks' samples, and updates the running ones. It can be differentiated any number of
/// times.
at::Tensor train_batch_norm(const std::shared_ptr<Communicator>& comm, const at::Tensor& input,
                            const BatchNormState& state);

}  // namespace isograd

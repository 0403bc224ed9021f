#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

#include "gradients/param_layout.h"

namespace isograd {

struct NormOptions {
  /// Positive, and may be infinity.
  double order = 2;
  /// If set, the ranks share the work as this sharded optimizer divides its state.
  const Optimizer* optimizer = nullptr;
  /// If set, only these parameters count.
  std::optional<std::vector<at::Tensor>> only;
  /// Whether the ranks' norms are combined on the CPU, in float64. Otherwise the host does not
  /// wait for the device, but all ranks must pass parameters of the same dtypes and device.
  bool on_cpu = false;
  /// Under tensor parallelism, the ranks that have the other slices, and copies of the rest.
  Communicator* tensor_ranks = nullptr;
};

/// Collective. The norm of the gradients that the ranks of `comm` hold between them, in at least 32
/// bits. The parameters' layouts decide which rank counts which elements, so that each counts once.
at::Tensor gradient_norm(Communicator& comm, const std::vector<at::Tensor>& parameters,
                         const NormOptions& options);

/// The norm of the gradients of a model's distinct `parameters`, whichever wrappers have them.
/// Collective over the ranks of each wrapper that shards some of the gradients. Every rank has the
/// others whole, and measures them alone. It is collective over a tensor-parallel group too. Throws
/// a `UsageError` for one stage of a pipeline.
at::Tensor model_gradient_norm(const std::vector<at::Tensor>& parameters, double order);

/// Local. Scales the parameters' gradients so that `norm` would become at most `max_norm`.
void clip_gradients(const std::vector<at::Tensor>& parameters, const at::Tensor& norm,
                    double max_norm);

}  // namespace isograd

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "sharding/optimizer.h"

namespace isograd {

/// An ordinary optimizer, over one rank's ranges. Its groups stand for those of the outer
/// optimizer with the same indices, and may be empty.
class LocalOptimizer : public Optimizer {
 public:
  virtual void add_group(std::vector<at::Tensor> parameters) = 0;
  /// Updates the parameters that have a gradient.
  virtual void step() = 0;

  /// Updates the elements from `begin` to `end`, which are multiples of `kVectorElements` or the
  /// parameter's size.
  using ChunkedUpdate = std::function<void(std::int64_t begin, std::int64_t end)>;
  /// Takes the gradient of a contiguous parameter, so that `step` skips it, and returns its update.
  /// Returns null, and changes nothing, if this optimizer cannot update a tensor in chunks.
  virtual ChunkedUpdate defer(const at::Tensor& /*parameter*/) { return nullptr; }
};

/// How a sharded optimizer makes its local optimizer.
struct LocalOptimizerFactory {
  std::string kind;
  std::function<std::unique_ptr<LocalOptimizer>(const std::vector<std::vector<at::Tensor>>& groups)>
      make;

  /// Whether an element's update is known to depend on no other element.
  bool elementwise = false;
  /// Whether the caller has seen to `require_elementwise` for the parameters that need it.
  bool is_vetted_for_slices = false;
  /// Learns which parameter a slice stands for, before the local optimizer gets it. May be null.
  std::function<void(const at::Tensor& slice, const at::Tensor& parameter)> on_slice;
};

/// Whether LibTorch's or torch's own class named `kind` runs on fused kernels here.
bool has_fused_kernels(const std::string& kind);

/// The factory for LibTorch's or torch's own class named `kind`, which runs on fused kernels where
/// there are some and comes from `make` otherwise.
LocalOptimizerFactory standard_factory(std::string kind,
                                       decltype(LocalOptimizerFactory::make) make);

/// Throws a `UsageError` if a trial on small tensors, in the groups of `outer`, shows that one's
/// update depends on another's gradient. Otherwise returns `local_factory`.
LocalOptimizerFactory refuse_coupling(LocalOptimizerFactory local_factory, const Optimizer& outer);
[[noreturn]] void refuse_whole_model_optimizer(const std::string& kind);

}  // namespace isograd

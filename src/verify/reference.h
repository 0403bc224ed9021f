#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "gradients/model.h"
#include "verify/diagnosis.h"
#include "verify/pieces.h"
#include "verify/verify.h"

namespace isograd::verification {

/// Gives the generators the state in which `replica` begins its forward.
void seed_for(int replica, c10::Device device);

struct WrongGradient {
  View view;
  /// For each element, the mean of the ranks' copies. It may be undefined.
  at::Tensor mean_of_copies;
};

/// The step as one process takes it: each replica's micro-batches in turn. Local. Parameters go by
/// their index in the `ParameterSnapshot`, and tensors are flat, as `values_of` gives them.
class ReferenceRun {
 public:
  struct Gradient {
    /// Undefined if no batch has one.
    at::Tensor values;
    /// The mean of the batches' norms.
    double terms = 0;
    /// Zero unless every batch's is sparse.
    std::int64_t sparse_dimensions = 0;
  };

  /// Computes the gradients. `tested` must outlive this.
  ReferenceRun(ModelUnderTest& tested, int replicas, int microbatches);

  [[nodiscard]] const Gradient& gradient(std::size_t parameter) const {
    return gradients_[parameter];
  }
  /// The root mean square of all gradients' elements.
  [[nodiscard]] double typical() const { return typical_; }
  /// The least precise dtype in the computation of any loss.
  [[nodiscard]] at::ScalarType dtype() const { return dtype_; }
  /// A few elements of each gradient, in float64.
  [[nodiscard]] at::Tensor sketch() const;
  /// Whether the losses drew random numbers.
  [[nodiscard]] bool is_random() const { return is_random_; }

  /// Runs the batches again, and splits the right gradient of each parameter in `wrong` by batch
  /// and by use, so that `diagnose` can explain the wrong one.
  std::map<std::size_t, Evidence> examine(const std::map<std::size_t, WrongGradient>& wrong);
  /// The weights after an update by `gradients`, some of which may be undefined. It is made in at
  /// least 32 bits, as a sharded optimizer's is.
  std::vector<at::Tensor> update(const std::vector<at::Tensor>& gradients);

 private:
  void add_gradients(double weight);
  /// Resets the buffers and the random generators.
  void begin_replica(int replica);
  /// Computes a batch's loss, after clearing the gradients. Call it for the batches in order.
  Loss forward(int batch);

  ModelUnderTest& tested_;
  const ParameterSnapshot snapshot_;
  const int microbatches_;
  /// Copies of the buffers' initial values.
  std::vector<at::Tensor> buffers_;
  /// Each batch's share of the mean gradient.
  std::vector<double> weights_;
  std::vector<Gradient> gradients_;
  double typical_ = 0;
  at::ScalarType dtype_ = at::kDouble;
  bool is_random_ = false;
};

}  // namespace isograd::verification

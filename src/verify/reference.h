#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <map>
#include <memory>
#include <vector>

#include "gradients/model.h"
#include "verify/diagnosis.h"
#include "verify/verify.h"

namespace isograd::verification {

/// Gives the generators the state in which `replica` begins its forward.
void seed_for(int replica, c10::Device device);

/// The step as one process takes it: each replica's batch in turn. Local. Parameters go by their
/// index in the `ParameterSnapshot`, and tensors are flat, as `values_of` gives them.
class ReferenceRun {
 public:
  struct Gradient {
    /// Undefined if no replica has one.
    at::Tensor values;
    /// The mean of the replicas' norms.
    double terms = 0;
    /// Zero unless every replica's is sparse.
    std::int64_t sparse_dimensions = 0;
  };

  /// Computes the gradients. `tested` must outlive this.
  ReferenceRun(ModelUnderTest& tested, int replicas);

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

  /// Runs the batches again, and splits the right gradient of each parameter in `wrong` by replica
  /// and by use, so that `diagnose` can explain the wrong one.
  std::map<std::size_t, Evidence> examine(const std::map<std::size_t, at::Tensor>& wrong);
  /// The weights after an update by `gradients`, some of which may be undefined. It is made in at
  /// least 32 bits, as a sharded optimizer's is.
  std::vector<at::Tensor> update(const std::vector<at::Tensor>& gradients);

 private:
  void add_gradients(double weight);
  /// Computes a replica's loss, after resetting the buffers, the random generators and the
  /// gradients.
  Loss forward(int replica);

  ModelUnderTest& tested_;
  const ParameterSnapshot snapshot_;
  /// Copies of the buffers' initial values.
  std::vector<at::Tensor> buffers_;
  /// Each replica's share of the mean gradient.
  std::vector<double> weights_;
  std::vector<Gradient> gradients_;
  double typical_ = 0;
  at::ScalarType dtype_ = at::kDouble;
  bool is_random_ = false;
};

}  // namespace isograd::verification

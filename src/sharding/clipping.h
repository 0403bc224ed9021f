#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <vector>

#include "comm/communicator.h"

namespace isograd {

/// The norm of gradients of which each rank counts a part.
class JointNorm {
 public:
  /// On the device the host need not wait, but all ranks must have added the same parameters.
  enum class Meeting : std::uint8_t { OnTheDevice, OnTheCpu };

  /// `order` is positive, and may be infinity.
  explicit JointNorm(double order);

  /// `part` is what this rank counts of the parameter's gradient. It may be undefined or sparse.
  void add(const at::Tensor& parameter, const at::Tensor& part);
  /// Collective. In at least 32 bits.
  [[nodiscard]] at::Tensor total(Communicator& comm, Meeting meeting) const;

 private:
  double order_;
  c10::Device device_ = c10::kCPU;
  at::ScalarType dtype_ = at::kFloat;
  std::vector<at::Tensor> norms_;
};

/// Local. Scales `gradients` so that `norm` would become at most `max_norm`.
void clip_gradients(const std::vector<at::Tensor>& gradients, const at::Tensor& norm,
                    double max_norm);

}  // namespace isograd

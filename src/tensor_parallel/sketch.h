#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cmath>
#include <cstdint>

namespace isograd {

/// A small summary of some tensors, with which ranks tell whether they have the same ones. Floats
/// may differ by rounding, since copies of a weight are reduced in different groups. It is sent as
/// bytes.
class Sketch {
 public:
  /// Reads all of a tensor of integers, and a sample of one of floats. Waits for its device.
  void add(const at::Tensor& tensor);

  /// Whether the floats are within `tolerance`, as a share of their norm, and all else is equal.
  /// Rounding stays far below the default, and another batch far above.
  [[nodiscard]] bool is_close_to(const Sketch& other, double tolerance = 0.05) const;
  /// The norm of the sampled floats.
  [[nodiscard]] double norm() const { return std::sqrt(squares_); }

 private:
  /// Of the sizes and the integers.
  std::uint64_t checksum_ = 0;
  /// The sampled floats, added up with random signs. The distance between two such lists estimates
  /// that between the samples.
  std::array<double, 16> sums_{};
  double squares_ = 0;
};

}  // namespace isograd

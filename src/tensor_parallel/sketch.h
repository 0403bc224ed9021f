#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <cstdint>

namespace isograd {

/// A small summary of some tensors, with which ranks tell whether they have the same ones. Floats
/// may differ by rounding, since copies of a weight are reduced in different groups. It is sent as
/// bytes.
class Sketch {
 public:
  /// Reads all of a tensor of integers, and a sample of one of floats. Waits for its device.
  void add(const at::Tensor& tensor);

  [[nodiscard]] bool is_close_to(const Sketch& other) const;

 private:
  /// Of the sizes and the integers.
  std::uint64_t checksum_ = 0;
  /// The sampled floats, added up with random signs. The distance between two such lists estimates
  /// that between the samples.
  std::array<double, 16> sums_{};
  double squares_ = 0;
};

}  // namespace isograd

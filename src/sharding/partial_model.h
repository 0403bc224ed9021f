#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace isograd {

/// Says, while it lives, that some parameters are only a part of a model, whose other parts are on
/// other ranks. An optimizer of theirs must then decide nothing for the whole. Thread-safe.
class PartialModel {
 public:
  explicit PartialModel(std::vector<at::Tensor> parameters);
  PartialModel(const PartialModel&) = delete;
  PartialModel& operator=(const PartialModel&) = delete;
  ~PartialModel();

  static bool has(const at::Tensor& parameter);

 private:
  std::vector<at::Tensor> parameters_;
};

}  // namespace isograd

#pragma once

#include <ATen/core/Tensor.h>

#include <string>
#include <vector>

#include "gradients/model.h"

namespace isograd::elastic {

/// Reads and writes the buffers that are part of a model's state. Caches are left alone.
class Buffers {
 public:
  /// `model` must outlive this.
  explicit Buffers(const Model& model);

  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  /// These throw a `UsageError` if the model has other buffers than at first.
  [[nodiscard]] std::vector<at::Tensor> copy();
  /// It resizes a buffer if need be.
  void assign(const std::vector<at::Tensor>& values);

 private:
  /// Finds the places of the persistent buffers, and returns their names.
  std::vector<std::string> survey();
  std::vector<at::Tensor> current();

  const Model& model_;
  /// Among all of the model's buffers, when it had `count_` of them.
  std::vector<std::size_t> places_;
  std::size_t count_ = 0;
  std::vector<std::string> names_;
};

}  // namespace isograd::elastic

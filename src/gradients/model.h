#pragma once

#include <ATen/core/Tensor.h>

#include <set>
#include <string>
#include <vector>

#include "compat/tensor.h"

namespace isograd {

template <typename T>
struct ModelLists {
  std::vector<T> parameters;
  std::vector<T> buffers;
};

/// How the reducer sees a C++, TorchScript or Python module. Both lists have the same order, name
/// a tied tensor as often as the module does, and leave out undefined tensors.
class Model {
 public:
  virtual ~Model() = default;
  /// Called in every backward pass, so it should be quick.
  [[nodiscard]] virtual ModelLists<at::Tensor> tensors() const = 0;
  [[nodiscard]] virtual ModelLists<std::string> names() const = 0;
  /// The names of the buffers that are not part of the model's state, such as caches.
  [[nodiscard]] virtual std::set<std::string> non_persistent_buffers() const { return {}; }

  /// The parameters, with a tied one only in its first place.
  [[nodiscard]] std::vector<at::Tensor> distinct_parameters() const;
};

/// A model's distinct parameters, as they were at one moment.
class ParameterSnapshot {
 public:
  ParameterSnapshot() = default;
  /// Throws a `UsageError` for a parameter that cannot be trained in parallel.
  explicit ParameterSnapshot(const Model& model);

  [[nodiscard]] const std::vector<at::Tensor>& parameters() const { return parameters_; }
  [[nodiscard]] const std::string& name(std::size_t parameter) const { return names_[parameter]; }
  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }
  /// The one device besides the CPU that has parameters, or the CPU.
  [[nodiscard]] c10::Device device() const { return device_; }
  /// Whether `listed`, from `Model::tensors`, are the same tensors with the same types and layouts.
  [[nodiscard]] bool matches(const std::vector<at::Tensor>& listed) const;

 private:
  struct Listing {
    TensorId tensor;
    at::ScalarType dtype;
    c10::Device device;
    c10::DimVector sizes;
    c10::DimVector strides;
  };

  std::vector<at::Tensor> parameters_;
  std::vector<std::string> names_;
  std::vector<Listing> listings_;
  c10::Device device_ = c10::kCPU;
};

}  // namespace isograd

#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradients/model.h"
#include "verify/pieces.h"
#include "verify/verify.h"

namespace isograd::verification {

/// The model of the distributed step, in terms of the whole model's parameters, which go by their
/// index in its `ParameterSnapshot`. The step may split a parameter, shard it or replace it, and
/// may replace a tied one with several *copies*.
class StepModel {
 public:
  /// `tested` must outlive this.
  StepModel(ModelUnderTest& tested, const Model& whole);

  /// Gives the parameters and buffers their part of the values of `whole`.
  void take_values_of(const Model& whole) const;
  /// Call it before the step, for `has_lost_gradient`.
  void watch_gradients();

  /// The distinct tensors that now stand for the parameter on this rank.
  [[nodiscard]] std::vector<at::Tensor> copies(std::size_t parameter) const;
  /// Whether backward has given one of those a gradient that it no longer has.
  [[nodiscard]] bool has_lost_gradient(std::size_t parameter) const;
  /// What this rank has of a copy's gradient, which must exist. Collective for a partial DTensor.
  [[nodiscard]] Piece gradient(std::size_t parameter, const at::Tensor& copy) const;
  [[nodiscard]] Piece weight(std::size_t parameter, const at::Tensor& copy) const;

 private:
  struct Parameter {
    /// Several if it is tied.
    std::vector<std::string> names;
    std::vector<std::int64_t> sizes;
  };

  /// `local` has the values of `copy` or of its gradient: all of them, or those from `begin` on.
  [[nodiscard]] LocalPart locate(std::size_t parameter, const at::Tensor& copy,
                                 const at::Tensor& local, std::optional<std::int64_t> begin) const;

  ModelUnderTest& tested_;
  std::vector<Parameter> parameters_;
  /// By name. The hooks share it, and run on autograd's threads.
  std::shared_ptr<std::map<std::string, std::atomic<bool>>> got_gradient_;
};

/// Whether the parameter is a DTensor, or one of several slices.
bool is_split(const ModelUnderTest& tested, const at::Tensor& parameter);

}  // namespace isograd::verification

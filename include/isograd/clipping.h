#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

namespace torch::nn {
class Module;
template <typename Contained>
class ModuleHolder;
}  // namespace torch::nn

namespace torch::jit {
struct Module;
}  // namespace torch::jit

namespace isograd {

class Pipeline;

/// Collective. Scales all gradients of a model so that their joint norm is at most `max_norm`, and
/// returns the norm that they had, which is the same on all ranks. `norm_type` may be infinity.
///
/// The model may be plain, or have a `DataParallel` at any level of sharding. Only sharded
/// gradients and pipelines need communication.
at::Tensor clip_grad_norm(const std::shared_ptr<torch::nn::Module>& model, double max_norm,
                          double norm_type = 2);
at::Tensor clip_grad_norm(const torch::jit::Module& model, double max_norm, double norm_type = 2);
at::Tensor clip_grad_norm(Pipeline& model, double max_norm, double norm_type = 2);
template <typename Contained>
at::Tensor clip_grad_norm(const torch::nn::ModuleHolder<Contained>& model, double max_norm,
                          double norm_type = 2) {
  return clip_grad_norm(std::shared_ptr<torch::nn::Module>(model.ptr()), max_norm, norm_type);
}

}  // namespace isograd

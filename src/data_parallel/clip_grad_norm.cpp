#include <isograd/clipping.h>
#include <isograd/error.h>
#include <isograd/pipeline.h>

#include "data_parallel/modules.h"
#include "sharding/clipping.h"

namespace isograd {
namespace {

at::Tensor clip_model(const Model& model, double max_norm, double norm_type) {
  const std::vector<at::Tensor> parameters = model.distinct_parameters();
  at::Tensor norm = model_gradient_norm(parameters, norm_type);
  clip_gradients(parameters, norm, max_norm);
  return norm;
}

}  // namespace

at::Tensor clip_grad_norm(const std::shared_ptr<torch::nn::Module>& model, double max_norm,
                          double norm_type) {
  if (!model) {
    throw UsageError("clip_grad_norm got a null module.");
  }
  return clip_model(*model_of(model), max_norm, norm_type);
}

at::Tensor clip_grad_norm(const torch::jit::Module& model, double max_norm, double norm_type) {
  return clip_model(*model_of(model), max_norm, norm_type);
}

at::Tensor clip_grad_norm(Pipeline& model, double max_norm, double norm_type) {
  return model.clip_grad_norm(max_norm, norm_type);
}

}  // namespace isograd

#include <isograd/error.h>
#include <isograd/tensor_parallel.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>

#include "base/text.h"
#include "comm/agreement.h"
#include "compat/placeholder.h"
#include "compat/storage.h"
#include "gradients/replicas.h"
#include "tensor_parallel/split_layer.h"

namespace isograd {
namespace {

// LibTorch's `clip_grad_norm_` calls one of these on each gradient, and has no hook. It would get
// another norm on each rank, and none that is the model's.
void refuse_slice(const at::Tensor& gradient) {
  // A sharded gradient comes here too, and its sealed storage has a message of its own.
  if (!is_sealed(gradient)) {
    throw UsageError(
        "This gradient is a slice under tensor parallelism, so its norm is not the model's. Use "
        "isograd's clip_grad_norm to clip or measure gradients. To read a slice, clone it.");
  }
}

at::Tensor refuse_norm(const at::Tensor& gradient, const at::Scalar& order) {
  refuse_slice(gradient);
  const auto plain = without_placeholder_kernels();
  return gradient.norm(order);
}

at::Tensor refuse_abs(const at::Tensor& gradient) {
  refuse_slice(gradient);
  const auto plain = without_placeholder_kernels();
  return gradient.abs();
}

const torch::Library kSliceKernels = [] {
  torch::Library kernels = placeholder_kernels();
  kernels.impl("norm.Scalar", refuse_norm);
  kernels.impl("abs", refuse_abs);
  return kernels;
}();

std::shared_ptr<SplitLayer> make_layer(const Group& group, const char* kind,
                                       std::int64_t features) {
  const std::shared_ptr<TensorGroup> ranks = TensorGroup::of(Internals::comm(group));
  return std::make_shared<SplitLayer>(ranks, text(kind, " ", ranks->count_layer()), features);
}

/// Collective. Gives all ranks rank 0's parameters of the unsplit layer, and its random numbers.
void start_alike(const SplitLayer& layer, const torch::nn::Module& whole) {
  const std::vector<at::Tensor> parameters = whole.parameters();
  Communicator& comm = *layer.group().comm();
  comm.run(kModelComparison, [&](const CallScope& scope) {
    require_equal(scope, {text(layer.name(), " of ", parameters.front().sizes())},
                  "Build the same model on every rank.");
    broadcast_tensors(scope, parameters, 0);
  });
  share_random_state(comm, c10::kCPU);
}

/// This rank's slice of `whole`, as a parameter whose layout lasts as long as it does.
at::Tensor split_parameter(const SplitLayer& layer, const at::Tensor& whole, std::int64_t dim) {
  at::Tensor parameter = layer.slice(whole, dim).requires_grad_();
  layer.group().after_each_pass([weak = WeakTensor(parameter),
                                 entry = layer.describe(parameter, dim),
                                 is_split = layer.own().size < layer.features()] {
    const at::Tensor alive = weak.lock();
    if (alive.defined() && alive.grad().defined() && is_split) {
      mark_as_placeholder(alive.grad());
    }
    return alive.defined();
  });
  return parameter;
}

}  // namespace

VocabParallelEmbeddingImpl::VocabParallelEmbeddingImpl(const torch::nn::EmbeddingOptions& options,
                                                       const Group& group)
    : layer_(make_layer(group, "VocabParallelEmbedding", options.num_embeddings())) {
  if (options.max_norm() || options.scale_grad_by_freq() || options.sparse()) {
    throw UsageError("VocabParallelEmbedding takes no max_norm, scale_grad_by_freq or sparse.");
  }
  const torch::nn::EmbeddingImpl whole(options);
  start_alike(*layer_, whole);
  padding_index_ = whole.options.padding_idx();
  weight = register_parameter("weight", split_parameter(*layer_, whole.weight, 0));
}

at::Tensor VocabParallelEmbeddingImpl::forward(const at::Tensor& indices) {
  return layer_->embed_rows(indices, weight, padding_index_);
}

ColumnParallelLinearImpl::ColumnParallelLinearImpl(const torch::nn::LinearOptions& linear,
                                                   const Group& group,
                                                   const ColumnParallelOptions& options)
    : gather_output_(options.gather_output),
      layer_(make_layer(group, "ColumnParallelLinear", linear.out_features())) {
  if (options.heads) {
    layer_->check_heads(*options.heads);
  }
  const torch::nn::LinearImpl whole(linear);
  start_alike(*layer_, whole);
  weight = register_parameter("weight", split_parameter(*layer_, whole.weight, 0));
  if (linear.bias()) {
    bias = register_parameter("bias", split_parameter(*layer_, whole.bias, 0));
  }
}

ColumnParallelLinearImpl::ColumnParallelLinearImpl(const VocabParallelEmbedding& embedding,
                                                   const ColumnParallelOptions& options)
    : gather_output_(options.gather_output),
      layer_(std::make_shared<SplitLayer>(embedding->layer_->shared_group(),
                                          "the head of " + embedding->layer_->name(),
                                          embedding->layer_->features())) {
  weight = register_parameter("weight", embedding->weight, embedding->weight.requires_grad());
}

at::Tensor ColumnParallelLinearImpl::forward(const at::Tensor& input) {
  return layer_->column_linear(input, weight, bias, gather_output_, is_training());
}

RowParallelLinearImpl::RowParallelLinearImpl(const torch::nn::LinearOptions& linear,
                                             const Group& group, const RowParallelOptions& options)
    : split_input_(options.split_input),
      layer_(make_layer(group, "RowParallelLinear", linear.in_features())) {
  const torch::nn::LinearImpl whole(linear);
  start_alike(*layer_, whole);
  weight = register_parameter("weight", split_parameter(*layer_, whole.weight, 1));
  if (linear.bias()) {
    bias = register_parameter("bias", whole.bias);
  }
}

at::Tensor RowParallelLinearImpl::forward(const at::Tensor& input) {
  return layer_->row_linear(input, weight, bias, split_input_);
}

}  // namespace isograd

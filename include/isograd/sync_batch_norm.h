#pragma once

#include <isograd/group.h>
#include <torch/nn/modules/batchnorm.h>

namespace isograd {

/// Batch normalisation of an (N, C, ...) input by the statistics of all ranks' samples.
///
/// In training, `forward` and its backward are collective over `group`. Ranks may have different
/// numbers of samples, or none. In evaluation nothing is sent. The parameters and buffers are those
/// of `torch::nn::BatchNorm1d`, so either loads what the other saved.
class SyncBatchNormImpl
    : public torch::nn::NormImplBase<1, SyncBatchNormImpl, torch::nn::BatchNormOptions> {
 public:
  SyncBatchNormImpl(const torch::nn::BatchNormOptions& options, Group group);

  at::Tensor forward(const at::Tensor& input);

 protected:
  void _check_input_dim(const at::Tensor& input) override;

 private:
  Group group_;
};

TORCH_MODULE(SyncBatchNorm);

}  // namespace isograd

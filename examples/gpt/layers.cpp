#include "layers.h"

namespace gpt {

namespace nn = torch::nn;

nn::AnyModule Layers::column_linear(const nn::LinearOptions& linear,
                                    const isograd::ColumnParallelOptions& options) const {
  return group_ ? nn::AnyModule(isograd::ColumnParallelLinear(linear, *group_, options))
                : nn::AnyModule(nn::Linear(linear));
}

nn::AnyModule Layers::row_linear(const nn::LinearOptions& linear,
                                 const isograd::RowParallelOptions& options) const {
  return group_ ? nn::AnyModule(isograd::RowParallelLinear(linear, *group_, options))
                : nn::AnyModule(nn::Linear(linear));
}

TiedLayers Layers::tied(std::int64_t vocabulary, std::int64_t width) const {
  if (group_) {
    const isograd::VocabParallelEmbedding embedding(nn::EmbeddingOptions(vocabulary, width),
                                                    *group_);
    return {.weight = embedding->weight,
            .embedding = nn::AnyModule(embedding),
            .head = nn::AnyModule(isograd::ColumnParallelLinear(embedding))};
  }
  const nn::Embedding embedding(vocabulary, width);
  const auto head = [weight = embedding->weight](const torch::Tensor& x) {
    return torch::linear(x, weight);
  };
  return {.weight = embedding->weight,
          .embedding = nn::AnyModule(embedding),
          .head = nn::AnyModule(nn::Functional(head))};
}

torch::Tensor Layers::summed_loss(const torch::Tensor& logits, const torch::Tensor& targets) const {
  if (group_) {
    return isograd::vocab_parallel_cross_entropy(logits, targets, *group_,
                                                 {.reduction = at::Reduction::Sum});
  }
  return nn::functional::cross_entropy(
      logits.flatten(0, 1), targets.flatten(),
      nn::functional::CrossEntropyFuncOptions().reduction(torch::kSum));
}

void Layers::copy_whole(const torch::Tensor& parameter, const torch::Tensor& whole) const {
  const torch::NoGradGuard no_grad;
  if (!group_ || parameter.sizes() == whole.sizes()) {
    whole.copy_(parameter);
    return;
  }
  const int dim = parameter.size(0) != whole.size(0) ? 0 : 1;
  whole.zero_().tensor_split(group_->size(), dim)[group_->rank()].copy_(parameter);
  group_->all_reduce(whole.detach());
}

}  // namespace gpt

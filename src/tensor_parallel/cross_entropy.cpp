#include <ATen/TensorOperators.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>
#include <isograd/error.h>
#include <isograd/tensor_parallel.h>
#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "device/tensors.h"
#include "gradients/replicas.h"
#include "tensor_parallel/split_layer.h"

namespace isograd {
namespace {

namespace autograd = torch::autograd;

constexpr const char* kCrossEntropy = "vocab_parallel_cross_entropy";
constexpr const char* kSplitTheHead =
    "Give the head the style \"colwise\", or use torch's own cross-entropy.";
/// Fewer logits of 16 bits could be equal by chance.
constexpr std::int64_t kLeastComparedWidth = 8;

/// Equal on two ranks only if they have the same first row, and its entries differ from each other.
/// Training on an accelerator does not wait for that: it fails in backward instead.
std::int64_t identity_of(const at::Tensor& logits, int rank) {
  if (logits.size(0) == 0 || (!logits.is_cpu() && logits.requires_grad())) {
    return rank;
  }
  const at::Tensor row = logits[0].cpu();
  return (row.max() > row.min()).item<bool>() ? static_cast<std::int64_t>(checksum(row)) : rank;
}

/// The loss of each row of `logits`, which is 0 for an ignored one.
struct SplitCrossEntropy : autograd::Function<SplitCrossEntropy> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& logits,
                            const at::Tensor& target, const at::Tensor& ignored, TensorGroup* group,
                            double smoothing) {
    const GroupInfo& info = group->comm()->info();
    group->expect_equal(target, "they have different targets. Give all the same batch.");
    const std::vector<std::int64_t> widths = group->meet(kCrossEntropy, nullptr, logits.size(1));
    const std::int64_t vocabulary = std::reduce(widths.begin(), widths.end());
    const ShardSpec::Range own{std::reduce(widths.begin(), widths.begin() + info.rank),
                               logits.size(1)};
    const at::Tensor classes = target.masked_fill(ignored, 0);
    if (classes.is_cpu() && ((classes < 0) | (classes >= vocabulary)).any().item<bool>()) {
      throw UsageError(text(kCrossEntropy, " got a target that is neither ignore_index nor in the ",
                            "vocabulary of ", vocabulary, " entries."));
    }

    const auto [local, elsewhere] = local_indices(classes, own, vocabulary);
    const at::Tensor wide = logits.to(widened(logits.scalar_type()));
    const at::Tensor chosen = wide.gather(1, local.unsqueeze(1)).squeeze(1);
    const at::Tensor terms = at::stack({wide.logsumexp(1), chosen.masked_fill(elsewhere, 0),
                                        smoothing > 0 ? wide.sum(1) : at::zeros_like(chosen)});
    const at::Tensor all = at::empty({info.size(), 3, logits.size(0)}, terms.options());
    const Operation operation = Operation::all_gather(info, all, terms);
    const std::vector<std::int64_t> identities = group->meet(
        kCrossEntropy, [&](const CallScope& scope) { scope.perform(operation); },
        identity_of(logits, info.rank));
    if (info.size() > 1 && logits.size(1) >= kLeastComparedWidth &&
        std::ranges::count(identities, identities.front()) == info.size()) {
      throw UsageError(text(kCrossEntropy, " got the same logits on all ranks. ", kSplitTheHead));
    }

    const at::Tensor log_sum = all.select(1, 0).logsumexp(0);
    const double uniform = smoothing / static_cast<double>(vocabulary);
    context->save_for_backward({logits, log_sum, local, elsewhere, ignored});
    context->saved_data["smoothing"] = smoothing;
    context->saved_data["uniform"] = uniform;
    return (log_sum - all.select(1, 1).sum(0) * (1 - smoothing) - all.select(1, 2).sum(0) * uniform)
        .masked_fill(ignored, 0);
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    TORCH_CHECK(!c10::GradMode::is_enabled(), kCrossEntropy, " cannot be differentiated twice.");
    const autograd::variable_list saved = context->get_saved_variables();
    const at::Tensor& logits = saved[0];
    const at::Tensor gradient = (logits - saved[1].unsqueeze(1)).exp_();
    if (const double uniform = context->saved_data["uniform"].toDouble(); uniform > 0) {
      gradient.sub_(uniform);
    }
    const at::Tensor is_here = saved[3].logical_not().to(gradient.scalar_type());
    gradient.scatter_add_(1, saved[2].unsqueeze(1),
                          is_here.unsqueeze(1) * (context->saved_data["smoothing"].toDouble() - 1));
    gradient.mul_(gradients[0].masked_fill(saved[4], 0).unsqueeze(1));
    return {gradient.to(logits.scalar_type()), {}, {}, {}, {}};
  }
};

}  // namespace

at::Tensor vocab_parallel_cross_entropy(const at::Tensor& logits, const at::Tensor& target,
                                        const Group& group, const CrossEntropyOptions& options) {
  if (!logits.is_floating_point() || logits.dim() == 0 || logits.size(-1) == 0 ||
      target.scalar_type() != at::kLong ||
      target.sizes() != logits.sizes().slice(0, logits.dim() - 1)) {
    throw UsageError(text(kCrossEntropy, " needs floating-point logits of [..., vocabulary] and ",
                          "int64 targets of [...], but got ", logits.sizes(), " ",
                          name_of(logits.scalar_type()), " and ", target.sizes(), " ",
                          name_of(target.scalar_type()), "."));
  }
  if (!(options.label_smoothing >= 0) || options.label_smoothing > 1) {
    throw UsageError(
        text("label_smoothing is ", options.label_smoothing, ", but must be from 0 to 1."));
  }
  const std::shared_ptr<TensorGroup> ranks = TensorGroup::of(Internals::comm(group));
  if (group.size() > 1 && ranks->gathered_width() == logits.size(-1)) {
    throw UsageError(
        text(kCrossEntropy, " got logits that the head has gathered. ", kSplitTheHead));
  }
  const at::Tensor classes = target.reshape({-1});
  const at::Tensor ignored = classes == options.ignore_index;
  const at::Tensor losses = SplitCrossEntropy::apply(logits.reshape({-1, logits.size(-1)}), classes,
                                                     ignored, ranks.get(), options.label_smoothing);
  if (options.reduction == at::Reduction::None) {
    return losses.view(target.sizes());
  }
  return options.reduction == at::Reduction::Sum ? losses.sum()
                                                 : losses.sum() / ignored.logical_not().sum();
}

}  // namespace isograd

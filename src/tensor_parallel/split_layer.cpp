#include "tensor_parallel/split_layer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/zeros.h>
#include <isograd/error.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/text.h"
#include "device/tensors.h"

namespace isograd {

namespace autograd = torch::autograd;

struct SplitLayer::Redistribute : autograd::Function<Redistribute> {
  struct Saved : torch::CustomClassHolder {
    Saved(std::shared_ptr<const SplitLayer> layer, Move move)
        : layer(std::move(layer)), move(move) {}
    std::shared_ptr<const SplitLayer> layer;
    Move move;
  };

  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& tensor,
                            const SplitLayer* layer, Move move, Pass pass) {
    context->saved_data["move"] =
        at::IValue::make_capsule(c10::make_intrusive<Saved>(layer->shared_from_this(), move));
    return layer->perform(tensor, move, pass);
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    static constexpr std::array kOpposites{Move::Sum, Move::Share, Move::Gather, Move::Slice};
    const auto capsule = context->saved_data["move"].toCapsule();
    const auto& saved = static_cast<const Saved&>(*capsule);
    autograd::variable_list results(4);
    in_hook(saved.layer->group().rethrow(), [&] {
      saved.layer->group().enter_backward();
      results[0] = saved.layer->redistribute(
          gradients[0], kOpposites.at(static_cast<std::size_t>(saved.move)), Pass::Backward);
    });
    return results;
  }
};

SplitLayer::SplitLayer(std::shared_ptr<TensorGroup> group, std::string name,
                       std::optional<std::int64_t> features)
    : group_(std::move(group)),
      name_(std::move(name)),
      features_(features.value_or(0)),
      calls_{"the forward of " + name_, "the backward of " + name_},
      problems_{text("they have different inputs for ", name_,
                     ". Give all ranks of the group the same batch. If they have that, an earlier "
                     "layer's output is split, and the plan does not join it again, or dropout "
                     "has run on a whole tensor between a colwise and a rowwise layer."),
                text("they have different gradients for the output of ", name_,
                     ". Give all ranks of the group the same targets and the same loss, and use a "
                     "split weight only by calling its layer.")} {
  if (const int ranks = group_->comm()->info().size(); features && features_ < ranks) {
    throw UsageError(text(name_, " has ", features_, " features to divide among ", ranks,
                          " ranks. Do not split it, or use fewer ranks."));
  }
}

ShardSpec::Range SplitLayer::range(int rank) const {
  const int ranks = group_->comm()->info().size();
  const std::int64_t longer = features_ % ranks;
  return {(rank * (features_ / ranks)) + std::min<std::int64_t>(rank, longer),
          (features_ / ranks) + (rank < longer ? 1 : 0)};
}

void SplitLayer::check_heads(std::int64_t heads) const {
  if (const int ranks = group_->comm()->info().size(); heads < 1 || heads % ranks != 0) {
    throw UsageError(text(name_, " has ", heads, " attention heads, which ", ranks,
                          " ranks cannot divide. Use a number of ranks that does, or do not split "
                          "the attention."));
  }
}

void SplitLayer::check_size(const char* what, const at::Tensor& tensor, std::int64_t dim,
                            std::int64_t expected) const {
  if (tensor.dim() <= std::max(dim, -dim - 1) || tensor.size(dim) != expected) {
    throw UsageError(text("The ", what, " of ", name_, " has the sizes ", tensor.sizes(),
                          ", but needs ", expected, " in dimension ", dim, ". This rank has ",
                          own().size, " of the layer's ", features_, " features."));
  }
}

at::Tensor SplitLayer::slice(const at::Tensor& whole, std::int64_t dim) const {
  check_size("whole weight", whole, dim, features_);
  return whole.detach().narrow(dim, own().begin, own().size).clone(at::MemoryFormat::Contiguous);
}

LayoutEntry SplitLayer::describe(const at::Tensor& parameter, std::int64_t dim) const {
  return add_to_layout(parameter, {.split = {{group_->comm(), dim, own().begin, features_}}});
}

at::Tensor SplitLayer::gather(const at::Tensor& slice, std::int64_t dim) const {
  check_size("weight", slice, dim, own().size);
  const c10::NoGradGuard no_grad;
  return all_gather(slice, dim, "the gathering of " + name_);
}

at::Tensor SplitLayer::all_gather(const at::Tensor& slice, std::int64_t dim,
                                  const std::string& call) const {
  const GroupInfo& info = group_->comm()->info();
  // All ranks send as much as the first, which has the longest slice.
  std::vector<std::int64_t> sizes = slice.sizes().vec();
  sizes[c10::maybe_wrap_dim(dim, slice.dim())] = range(0).size;
  at::Tensor sent = alias_of(slice);
  if (own().size < range(0).size) {
    sent = at::zeros(sizes, slice.options());
    sent.narrow(dim, 0, own().size).copy_(slice);
  }
  sizes.insert(sizes.begin(), info.size());
  const at::Tensor all = at::empty(sizes, slice.options());
  const Operation operation = Operation::all_gather(info, all, sent);
  group_->meet(call, [&](const CallScope& scope) { scope.perform(operation); });
  std::vector<at::Tensor> slices = all.unbind();
  for (int rank = 0; rank < info.size(); ++rank) {
    slices[rank] = slices[rank].narrow(dim, 0, range(rank).size);
  }
  return at::cat(slices, dim);
}

at::Tensor SplitLayer::perform(const at::Tensor& tensor, Move move, Pass pass) const {
  const auto index = static_cast<std::size_t>(pass);
  if (move == Move::Share || move == Move::Slice) {
    // A whole weight is left to `WeightCheck`, since rounding may make small ones differ.
    if (features_ > 0) {
      group_->expect_equal(tensor, problems_.at(index));
    }
    return move == Move::Share ? tensor : slice(tensor, -1);
  }
  if (move == Move::Gather) {
    return all_gather(tensor, -1, calls_.at(index));
  }
  // A copy, because selective checkpointing may have kept the term.
  at::Tensor sum = tensor.clone(at::MemoryFormat::Contiguous);
  const Operation operation = Operation::all_reduce(sum, ReduceOp::Sum);
  group_->meet(calls_.at(index), [&](const CallScope& scope) { scope.perform(operation); });
  return sum;
}

at::Tensor SplitLayer::redistribute(const at::Tensor& tensor, Move move, Pass pass) const {
  return c10::GradMode::is_enabled() && tensor.requires_grad()
             ? Redistribute::apply(tensor, this, move, pass)
             : perform(tensor, move, pass);
}

at::Tensor SplitLayer::share(const at::Tensor& whole) const {
  return group_->wrap_once(whole, [&] { return redistribute(whole, Move::Share, Pass::Forward); });
}

at::Tensor SplitLayer::share_weight(const at::Tensor& weight) const {
  return redistribute(weight, Move::Share, Pass::Forward);
}

at::Tensor SplitLayer::column_linear(const at::Tensor& input, const at::Tensor& weight,
                                     const at::Tensor& bias, bool gather_output,
                                     bool is_training) const {
  check_size("weight", weight, 0, own().size);
  at::Tensor output = at::linear(share(input), weight, bias);
  if (gather_output) {
    output = redistribute(output, Move::Gather, Pass::Forward);
  } else if (is_training) {
    group_->split_random(output.device());
  }
  group_->set_gathered_width(gather_output ? std::optional(features_) : std::nullopt);
  return output;
}

at::Tensor SplitLayer::row_linear(const at::Tensor& input, const at::Tensor& weight,
                                  const at::Tensor& bias, bool split_input) const {
  check_size("weight", weight, 1, own().size);
  check_size("input", input, -1, split_input ? features_ : own().size);
  const at::Tensor term =
      at::linear(split_input ? redistribute(input, Move::Slice, Pass::Forward) : input, weight);
  const at::Tensor sum = redistribute(term, Move::Sum, Pass::Forward);
  // Under autocast the sum has another dtype than the bias.
  return bias.defined() ? sum + bias.to(sum.scalar_type()) : sum;
}

std::pair<at::Tensor, at::Tensor> local_indices(const at::Tensor& indices, ShardSpec::Range range,
                                                std::int64_t size) {
  const at::Tensor local = indices - range.begin;
  const at::Tensor elsewhere =
      ((local < 0) | (local >= range.size)) & (indices >= 0) & (indices < size);
  return {local.masked_fill(elsewhere, 0), elsewhere};
}

at::Tensor SplitLayer::embed_rows(const at::Tensor& indices, const at::Tensor& weight,
                                  std::optional<std::int64_t> padding_index) const {
  const auto [begin, size] = own();
  check_size("weight", weight, 0, size);
  group_->expect_equal(indices, problems_.front());
  const auto [local, elsewhere] = local_indices(indices, own(), features_);
  const std::int64_t padding = padding_index.value_or(-1) - begin;
  const at::Tensor rows =
      at::embedding(weight, local, padding >= 0 && padding < size ? padding : -1);
  return redistribute(rows.masked_fill(elsewhere.unsqueeze(-1), 0), Move::Sum, Pass::Forward);
}

at::Tensor SplitLayer::embed_columns(const at::Tensor& indices, const at::Tensor& weight,
                                     std::optional<std::int64_t> padding_index) const {
  check_size("weight", weight, 1, own().size);
  group_->expect_equal(indices, problems_.front());
  return redistribute(at::embedding(weight, indices, padding_index.value_or(-1)), Move::Gather,
                      Pass::Forward);
}

}  // namespace isograd

#include "data_parallel/batch_norm.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/full.h>
#include <isograd/error.h>
#include <isograd/sync_batch_norm.h>
#include <torch/csrc/autograd/custom_function.h>

#include "base/text.h"
#include "comm/communicator.h"
#include "compat/autograd_threads.h"

namespace isograd {
namespace {

namespace autograd = torch::autograd;

struct SavedCommunicator : torch::CustomClassHolder {
  explicit SavedCommunicator(std::shared_ptr<Communicator> comm) : comm(std::move(comm)) {}
  std::shared_ptr<Communicator> comm;
};

/// Every rank's loss depends on the sum, so its gradient is a sum over the ranks too.
struct SumOverRanks : autograd::Function<SumOverRanks> {
  static at::Tensor forward(autograd::AutogradContext* context, const at::Tensor& term,
                            const std::shared_ptr<Communicator>& comm) {
    context->saved_data["communicator"] =
        at::IValue::make_capsule(c10::make_intrusive<SavedCommunicator>(comm));
    at::Tensor sum = term.clone(at::MemoryFormat::Contiguous);
    comm->run(Operation::all_reduce(sum, ReduceOp::Sum), "the statistics of SyncBatchNorm");
    return sum;
  }

  static autograd::variable_list backward(autograd::AutogradContext* context,
                                          const autograd::variable_list& gradients) {
    const auto saved = context->saved_data["communicator"].toCapsule();
    return {apply(gradients[0], static_cast<const SavedCommunicator&>(*saved).comm), {}};
  }
};

void update_running_statistics(const BatchNormState& state, const at::Tensor& mean,
                               const at::Tensor& unbiased_variance) {
  const c10::NoGradGuard no_grad;
  if (state.num_batches_tracked.defined()) {
    state.num_batches_tracked.add_(1);
  }
  const auto update = [&](const at::Tensor& running, const at::Tensor& value) {
    const at::Tensor old = running.to(at::kDouble);
    running.copy_(state.momentum || !state.num_batches_tracked.defined()
                      ? old.lerp(value, state.momentum.value_or(0))
                      : old.lerp(value, state.num_batches_tracked.to(at::kDouble).reciprocal()));
  };
  if (state.running_mean.defined()) {
    update(state.running_mean, mean);
    update(state.running_var, unbiased_variance);
  }
}

}  // namespace

at::Tensor train_batch_norm(const std::shared_ptr<Communicator>& comm, const at::Tensor& input,
                            const BatchNormState& state) {
  check_readable("SyncBatchNorm", input);
  const at::Tensor& per_channel = state.weight.defined() ? state.weight : state.running_mean;
  if (input.dim() < 2 || !input.is_floating_point() ||
      (per_channel.defined() && per_channel.numel() != input.size(1))) {
    throw UsageError(text("SyncBatchNorm needs floats of sizes (N, ",
                          per_channel.defined() ? text(per_channel.numel()) : "C",
                          ", ...), but got ", name_of(input.scalar_type()), " ", input.sizes(),
                          "."));
  }
  const std::int64_t channels = input.size(1);
  std::vector<std::int64_t> shape(input.dim(), 1);
  shape[1] = channels;
  std::vector<std::int64_t> others{0};
  double own_count = static_cast<double>(input.size(0));
  for (std::int64_t dim = 2; dim < input.dim(); ++dim) {
    others.push_back(dim);
    own_count *= static_cast<double>(input.size(dim));
  }
  const at::ScalarType math = at::toOpMathType(input.scalar_type());
  const auto spread = [&](const at::Tensor& values) { return values.to(math).view(shape); };

  note_training_thread();
  // The count is summed on the CPU, so that reading it waits for no device.
  const auto count = SumOverRanks::apply(at::full({}, own_count, at::kDouble), comm).item<double>();
  if (count < 2) {
    throw UsageError(
        text("SyncBatchNorm needs at least 2 values per channel to train, but the ranks "
             "have ",
             count, " between them."));
  }
  const at::Tensor values = input.to(math);
  const at::Tensor mean = SumOverRanks::apply(values.sum(others).to(at::kDouble), comm) / count;
  // A second pass, because the mean of the squares would cancel when the mean is large.
  const at::Tensor centred = values - spread(mean);
  const at::Tensor squares =
      SumOverRanks::apply(centred.square().sum(others).to(at::kDouble), comm);
  update_running_statistics(state, mean, squares / (count - 1));

  const at::Tensor scale = (squares / count + state.eps).rsqrt();
  const at::Tensor output = centred * spread(state.weight.defined() ? scale * state.weight : scale);
  return (state.bias.defined() ? output + spread(state.bias) : output).to(input.scalar_type());
}

SyncBatchNormImpl::SyncBatchNormImpl(const torch::nn::BatchNormOptions& options, Group group)
    : NormImplBase(options), group_(std::move(group)) {}

void SyncBatchNormImpl::_check_input_dim(const at::Tensor& input) {
  if (input.dim() < 2) {
    throw UsageError(text("SyncBatchNorm needs sizes (N, C, ...), but got ", input.sizes(), "."));
  }
}

at::Tensor SyncBatchNormImpl::forward(const at::Tensor& input) {
  _check_input_dim(input);
  if (!is_training()) {
    return at::batch_norm(input, weight, bias, running_mean, running_var, !running_mean.defined(),
                          0, options.eps(), /*cudnn_enabled=*/false);
  }
  return train_batch_norm(Internals::comm(group_), input,
                          {weight, bias, running_mean, running_var, num_batches_tracked,
                           options.momentum(), options.eps()});
}

}  // namespace isograd

#include "pipeline/twins.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <torch/utils.h>

namespace isograd::testing {
namespace {

using Flow = std::tuple<at::Tensor, at::Tensor, at::Tensor>;

struct Weighted : torch::nn::Module {
  Weighted(const at::Tensor& matrix, int index, Probe probe)
      : weight(register_parameter("weight", matrix)), index(index), probe(std::move(probe)) {}

  [[nodiscard]] at::Tensor apply(const at::Tensor& input) const {
    at::Tensor output = input.mm(weight).tanh();
    if (probe) {
      probe(index, false);
    }
    if (probe && output.requires_grad()) {
      output.register_hook([this](const at::Tensor&) { probe(index, true); });
    }
    return output;
  }

  at::Tensor weight;
  int index;
  Probe probe;
};

struct First : Weighted {
  using Weighted::Weighted;
  Flow forward(const at::Tensor& input) {
    const at::Tensor hidden = apply(input);
    return {hidden, hidden * 2, input.gt(0)};
  }
};

struct Middle : Weighted {
  using Weighted::Weighted;
  Flow forward(const Flow& flow) {
    const auto& [hidden, skip, mask] = flow;
    return {apply(hidden), skip, mask};
  }
};

struct Last : Weighted {
  using Weighted::Weighted;
  at::Tensor forward(const Flow& flow) {
    const auto& [hidden, skip, mask] = flow;
    return apply(hidden + (skip * mask));
  }
};

}  // namespace

torch::nn::Sequential tangled_model(int seed, const Probe& probe) {
  const at::Generator random = at::detail::createCPUGenerator(seed + 1);
  const auto matrix = [&] { return at::randn({kFeatures, kFeatures}, random) / 2; };
  const auto first = std::make_shared<First>(matrix(), 0, probe);
  const auto twice = std::make_shared<Middle>(matrix(), 1, probe);
  const auto third = std::make_shared<Middle>(matrix(), 2, probe);
  const auto fourth = std::make_shared<Middle>(matrix(), 3, probe);
  return torch::nn::Sequential(first, twice, third, fourth, twice,
                               std::make_shared<Last>(first->weight, 5, probe));
}

Rows rows_of(int replica, int step, std::int64_t count) {
  const at::Generator random = at::detail::createCPUGenerator((1000 * step) + replica + 50);
  at::Tensor inputs = at::randn({count, kFeatures}, random);
  return {std::move(inputs), at::randn({count, kFeatures}, random)};
}

at::Tensor mean_square(const at::Tensor& output, const at::Tensor& targets) {
  const at::Tensor error = output - targets;
  return (error * error).sum() / output.size(0);
}

PipelineTwins::PipelineTwins(const Group& world, const PipelineOptions& options, const Probe& probe)
    : world(world),
      reference(tangled_model(0)),
      pipeline(tangled_model(world.rank(), probe), mean_square, world, options) {
  follow_weights();
}

void PipelineTwins::follow_weights() {
  const torch::NoGradGuard no_grad;
  const auto own = pipeline.named_parameters();
  for (const char* name : {"0.weight", "1.weight", "2.weight", "3.weight"}) {
    const at::Tensor holder = at::tensor(own.contains(name) ? world.rank() : world.size());
    world.all_reduce(holder, ReduceOp::Min);
    const at::Tensor values = reference->named_parameters()[name];
    if (own.contains(name)) {
      values.copy_(own[name].detach());
    }
    world.broadcast(values, holder.item<int>());
    EXPECT_TRUE(!own.contains(name) || own[name].detach().cpu().equal(values))
        << "The copies of " << name << " differ.";
  }
}

double PipelineTwins::run_reference(int step, const std::vector<std::int64_t>& counts) {
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> targets;
  for (const std::int64_t count : counts) {
    const Rows rows = rows_of(static_cast<int>(inputs.size()), step, count);
    inputs.push_back(rows.inputs);
    targets.push_back(rows.targets);
  }
  const at::Tensor loss = mean_square(reference->forward(at::cat(inputs)), at::cat(targets));
  loss.backward();
  return loss.item<double>();
}

void PipelineTwins::expect_call(int step, const std::vector<std::int64_t>& counts) {
  const auto [inputs, targets] = rows_of(pipeline.replica(), step, counts.at(pipeline.replica()));
  const auto loss = pipeline.forward_backward(inputs, targets).item<double>();
  EXPECT_NEAR(loss, run_reference(step, counts), 1e-4);
  EXPECT_TRUE(gradients_match());
}

::testing::AssertionResult PipelineTwins::gradients_match() const {
  for (const auto& parameter : pipeline.named_parameters()) {
    const at::Tensor expected = reference->named_parameters()[parameter.key()].grad();
    if (!parameter->grad().defined() || !parameter->grad().cpu().allclose(expected, 1e-4, 1e-5)) {
      return ::testing::AssertionFailure() << parameter.key() << " has another gradient than\n"
                                           << expected;
    }
  }
  return ::testing::AssertionSuccess();
}

void PipelineTwins::clear_gradients() const {
  reference.ptr()->zero_grad();
  for (const at::Tensor& parameter : pipeline.parameters()) {
    parameter.mutable_grad().reset();
  }
}

}  // namespace isograd::testing

#include <vector>

#include "checks.h"

namespace release {
namespace {

using isograd::Pipeline;

at::Tensor mean_error(const at::Tensor& output, const at::Tensor& target) {
  return at::mse_loss(output, target);
}

/// Compares every call with `alone`, which has the same weights.
void check_calls_of(Pipeline& pipeline, torch::nn::Sequential alone) {
  const int replica = pipeline.replica();
  const Pipeline::Batch inputs = inputs_of(replica);
  const Pipeline::Batch targets = Pipeline::Tensors{targets_of(replica)};
  at::Tensor wanted = at::zeros({}, at::kDouble);
  for (int batch = 0; batch < pipeline.replicas(); ++batch) {
    wanted = wanted + loss_of(alone, batch) / pipeline.replicas();
  }
  (3 * wanted).backward();

  pipeline.train();
  expect_close(pipeline.forward_backward(inputs, targets), wanted);
  expect_close(pipeline.forward_backward(inputs, targets, 2), wanted);
  std::vector<at::Tensor> gradients;
  for (const at::Tensor& parameter : alone->parameters()) {
    gradients.push_back(parameter.grad().flatten());
  }
  expect_close(pipeline.clip_grad_norm(0.1, 1), at::cat(gradients).abs().sum());
  torch::nn::utils::clip_grad_norm_(alone->parameters(), 0.1, 1);
  expect(pipeline.parameters().size() == pipeline.named_parameters().size());
  for (const auto& parameter : pipeline.named_parameters()) {
    expect_close(parameter.value().grad(), alone->named_parameters()[parameter.key()].grad());
  }

  pipeline.train(false);
  expect_close(pipeline.evaluate(inputs, targets), wanted);
  const Pipeline::Tensors outputs = pipeline.forward({inputs_of(replica)});
  if (pipeline.stage() + 1 == pipeline.stages()) {
    expect_close(outputs.at(0), alone->forward(inputs_of(replica)));
  } else {
    expect(outputs.empty());
  }
}

void check_stages(const isograd::Group& world, const std::filesystem::path& folder) {
  Pipeline pipeline(make_model(), mean_error, world, {.balance = {2, 2, 1}});
  expect(pipeline.stage() == world.rank() && pipeline.stages() == kRanks);
  expect(pipeline.replicas() == 1 && pipeline.data_group().size() == 1);
  expect(pipeline.named_parameters().contains(std::to_string(2 * world.rank()) + ".weight"));
  check_calls_of(pipeline, make_model());

  isograd::save(folder / "pipeline", {.model = pipeline});
  auto unsplit = make_model(1);
  isograd::load(folder / "pipeline", {.model = unsplit});
  expect_same_weights(*unsplit, *make_model());
}

void check_replicas(const isograd::Group& world) {
  const Pipeline::LossFunction summed = [](const Pipeline::Tensors& outputs,
                                           const Pipeline::Tensors& targets) {
    const isograd::Loss loss((outputs[0] - targets[0]).square().sum(), outputs[0].numel());
    expect(loss.value.dim() == 0 && loss.count == outputs[0].numel());
    return isograd::Loss(loss.value, loss.count);
  };
  const isograd::PipelineOptions options{.stages = 1,
                                         .microbatches = 4,
                                         .schedule = isograd::Schedule::Interleaved,
                                         .chunks = 2,
                                         .balance = {3, 2},
                                         .shared = isograd::Shared::Replicate,
                                         .reduction = isograd::LossReduction::Sum,
                                         .recompute = true,
                                         .device = at::Device(at::kCPU),
                                         .bucket_bytes = 64,
                                         .overlap = true,
                                         .check_drift = false,
                                         .check_finite = false};
  Pipeline pipeline(make_model(world.rank()), summed, world, options);
  expect(pipeline.replica() == world.rank() && pipeline.data_group().size() == kRanks);
  check_calls_of(pipeline, make_model());
}

/// The first and the last stage use one layer, and a factory makes the layer between them.
void check_shared_layer(const isograd::Group& world, isograd::Shared shared,
                        isograd::Schedule schedule) {
  const auto make_layer = [](int seed) {
    return torch::nn::Linear(make_model(seed)->ptr<torch::nn::LinearImpl>(0));
  };
  const torch::nn::Linear outer = make_layer(0);
  const std::vector<Pipeline::Layer> layers = {outer, [&] { return make_layer(1); }, outer};
  Pipeline pipeline(
      layers, mean_error, world,
      {.schedule = schedule, .shared = shared, .reduction = isograd::LossReduction::Mean});
  pipeline.forward_backward(inputs_of(0), targets_of(0));

  torch::nn::Sequential alone(make_layer(0), make_layer(1));
  mean_error(alone[0]->as<torch::nn::Linear>()->forward(alone->forward(inputs_of(0))),
             targets_of(0))
      .backward();
  const bool only_borrows = shared == isograd::Shared::Transmit && pipeline.stage() == 2;
  expect(pipeline.parameters().size() == (only_borrows ? 0U : 2U));
  for (const auto& parameter : pipeline.named_parameters()) {
    expect_close(parameter.value().grad(), alone->named_parameters()[parameter.key()].grad());
  }
}

}  // namespace

void check_pipelines(const isograd::Group& world, const std::filesystem::path& folder) {
  check_stages(world, folder);
  check_replicas(world);
  check_shared_layer(world, isograd::Shared::Replicate, isograd::Schedule::OneForwardOneBackward);
  check_shared_layer(world, isograd::Shared::Transmit, isograd::Schedule::GPipe);
}

}  // namespace release

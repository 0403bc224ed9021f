// Sharding, and checkpoints.

#include <torch/csrc/jit/api/module.h>

#include <limits>
#include <memory>
#include <optional>
#include <vector>

#include "checks.h"

namespace release {
namespace {

namespace optim = torch::optim;

optim::AdamWOptions adamw_options() {
  return optim::AdamWOptions(0.1).eps(1e-2);
}

at::Tensor gathered_loss(torch::nn::Sequential& model, int batch) {
  at::Tensor hidden = inputs_of(batch);
  for (torch::nn::AnyModule& layer : *model) {
    hidden = isograd::gathered(*layer.ptr(), [&] { return layer.forward(hidden); });
  }
  return at::mse_loss(hidden, targets_of(batch));
}

void check_level(const isograd::Group& world, int level) {
  auto model = make_model(world.rank());
  auto alone = make_model();
  isograd::DataParallelOptions options{.bucket_bytes = 64, .overlap = level == 3};
  if (level == 3) {
    isograd::shard_parameters(*model[0], world);
    options.shard_parameters = {model[0], model[2], model[4]};
  }
  isograd::ShardedOptimizer optimizer(model->parameters(), adamw_options(), world);
  using Recipients = isograd::DataParallel::Recipients;
  const isograd::DataParallel parallel(
      model, level == 1 ? Recipients(world) : Recipients(optimizer), options);
  optim::AdamW plain(alone->parameters(), adamw_options());

  for (int first = 0; first < 3 * kRanks; first += kRanks) {
    optimizer.zero_grad();
    plain.zero_grad();
    gathered_loss(model, first + world.rank()).backward();
    backward_alone(alone, first);
    double largest = 0;
    std::vector<at::Tensor> gradients;
    for (const at::Tensor& parameter : alone->parameters()) {
      largest = std::max(largest, parameter.grad().abs().max().item<double>());
      gradients.push_back(parameter.grad().flatten());
    }
    const double infinity = std::numeric_limits<double>::infinity();
    expect_close(optimizer.clip_grad_norm(infinity, infinity), at::full({}, largest));
    expect_close(optimizer.clip_grad_norm(0.1), at::cat(gradients).norm());
    torch::nn::utils::clip_grad_norm_(alone->parameters(), 0.1);
    optimizer.step();
    plain.step();
  }
  isograd::gathered(*model, [&] { expect_same_weights(*model, *alone); });

  torch::serialize::OutputArchive output;
  torch::serialize::InputArchive input;
  expect_throws<isograd::UsageError>([&] { optimizer.save(output); });
  expect_throws<isograd::UsageError>([&] { optimizer.load(input); });
}

/// One optimizer has groups, the other a factory, and the last layer neither.
void check_two_optimizers(const isograd::Group& world) {
  auto model = make_model();
  auto alone = make_model();
  const auto groups_of = [](const torch::nn::Module& layer) {
    std::vector<optim::OptimizerParamGroup> groups;
    groups.emplace_back(std::vector{layer.parameters()[0]});
    groups.emplace_back(std::vector{layer.parameters()[1]}, std::make_unique<optim::SGDOptions>(2));
    return groups;
  };
  const isograd::ShardedOptimizer::Factory factory = [](const auto& groups) {
    return std::make_unique<optim::SGD>(groups, optim::SGDOptions(0.25));
  };
  isograd::ShardedOptimizer first(groups_of(*model[0]), optim::SGDOptions(0.5), world);
  isograd::ShardedOptimizer second(model[2]->parameters(), optim::SGDOptions(0.25), world, factory);
  const isograd::DataParallel parallel(model, {first, second});
  const at::Tensor loss = first.step([&] {
    at::Tensor own = loss_of(model, world.rank());
    own.backward();
    return own;
  });
  second.step();

  expect_close(loss, loss_of(alone, world.rank()));
  backward_alone(alone, 0);
  optim::SGD(groups_of(*alone[0]), optim::SGDOptions(0.5)).step();
  optim::SGD(alone[2]->parameters(), 0.25).step();
  expect_same_weights(*model, *alone);
  expect_same_gradients(*model[4], *alone[4]);
}

}  // namespace

void check_sharding(const isograd::Group& world) {
  for (const int level : {1, 2, 3}) {
    check_level(world, level);
  }
  check_two_optimizers(world);
}

void check_checkpoints(const isograd::Group& world, const std::filesystem::path& folder) {
  auto model = make_model();
  isograd::ShardedOptimizer optimizer(model->parameters(), adamw_options(), world);
  const isograd::DataParallel parallel(model, optimizer);
  loss_of(model, world.rank()).backward();
  optimizer.step();
  const std::filesystem::path path = folder / "sharded";
  isograd::save(path, isograd::SaveOptions{.model = model,
                                           .optimizer = &optimizer,
                                           .extra = 7,
                                           .rank_state = 10 * world.rank(),
                                           .group = world});

  // A plain model and optimizer resume, and take the second step of one process.
  auto resumed = make_model(1);
  optim::AdamW plain(resumed->parameters(), adamw_options());
  const isograd::ModelHandle handle = resumed.ptr();
  const isograd::LoadOptions options{.model = handle, .optimizer = &plain, .group = world};
  expect(isograd::load(path, options).toInt() == 7);
  backward_alone(resumed, kRanks);
  plain.step();
  auto alone = make_model();
  optim::AdamW uninterrupted(alone->parameters(), adamw_options());
  for (const int first : {0, kRanks}) {
    uninterrupted.zero_grad();
    backward_alone(alone, first);
    uninterrupted.step();
  }
  expect_same_weights(*resumed, *alone);

  expect(isograd::load(path).toInt() == 7);
  const std::vector<c10::IValue> states = isograd::load_rank_states(path);
  expect(states.size() == 3 && states[0].toInt() == 0 && states[2].toInt() == 20);
  expect_throws<isograd::UsageError>([&] { isograd::load(folder / "absent"); });

  // commands.py exports this one.
  torch::jit::Module script("Model");
  script.register_parameter("weight", at::arange(6, at::kFloat).view({2, 3}), /*is_buffer=*/false);
  isograd::save(folder / "counting", {.model = script, .group = world});
}

}  // namespace release

#include <torch/csrc/jit/api/module.h>

#include <sstream>
#include <vector>

#include "checks.h"

namespace release {
namespace {

void check_training(const isograd::Group& world, const isograd::DataParallelOptions& options) {
  auto model = make_model(world.rank());
  auto alone = make_model();
  const isograd::DataParallel parallel(model, world, options);
  torch::optim::SGD optimizer(model->parameters(), 0.5);
  torch::optim::SGD plain(alone->parameters(), 0.5);
  for (int first = 0; first < 3 * kRanks; first += kRanks) {
    optimizer.zero_grad();
    plain.zero_grad();
    loss_of(model, first + world.rank()).backward();
    backward_alone(alone, first);
    expect_same_gradients(*model, *alone);
    optimizer.step();
    plain.step();
  }
  expect_same_weights(*model, *alone);
}

/// Rank r has two batches of r + 1 rows.
void check_accumulation(const isograd::Group& world) {
  auto model = make_model();
  auto alone = make_model();
  const isograd::DataParallel::Recipients recipients = world;
  isograd::DataParallel parallel(model.ptr(), recipients);
  const int rows = world.rank() + 1;
  {
    const isograd::DataParallel::NoSync guard = parallel.no_sync();
    parallel.count_samples(rows);
    (loss_of(model, 0, rows) * rows).backward();
  }
  parallel.count_samples(rows);
  (loss_of(model, 1, rows) * rows).backward();
  for (int count = 1; count <= kRanks; ++count) {
    ((loss_of(alone, 0, count) + loss_of(alone, 1, count)) * count / 12).backward();
  }
  expect_same_gradients(*model, *alone);
}

void check_abort_and_track(const isograd::Group& world) {
  auto model = make_model();
  auto alone = make_model();
  isograd::DataParallel parallel(model, world);
  const at::Tensor loss = loss_of(model, world.rank());
  if (world.rank() == 1) {
    loss.register_hook([](const at::Tensor&) { throw std::range_error("on purpose"); });
    expect_throws<std::range_error>([&] { parallel.track(loss).backward(); });
  } else {
    expect_throws<isograd::StepAbortedError>([&] { parallel.track(loss).backward(); });
  }

  // Rank 2's loss depends on no parameter.
  parallel.track(world.rank() < 2 ? loss_of(model, world.rank()) : at::zeros({})).backward();
  ((loss_of(alone, 0) + loss_of(alone, 1)) / kRanks).backward();
  expect_same_gradients(*model, *alone);
}

/// Rank r has 3 - r batches.
void check_join(const isograd::Group& world) {
  auto model = make_model();
  auto alone = make_model();
  isograd::DataParallel parallel(model, world);
  torch::optim::SGD optimizer(model->parameters(), 0.5);
  const auto update = [&] {
    optimizer.step();
    optimizer.zero_grad();
  };
  for (int step = 0; step < kRanks - world.rank(); ++step) {
    loss_of(model, (step * kRanks) + world.rank()).backward();
    update();
  }
  parallel.join(update);

  torch::optim::SGD plain(alone->parameters(), 0.5);
  for (int step = 0; step < kRanks; ++step) {
    plain.zero_grad();
    backward_alone(alone, step * kRanks, kRanks - step);
    plain.step();
  }
  expect_same_weights(*model, *alone);
}

void check_script_module(const isograd::Group& world) {
  for (const bool broadcast : {true, false}) {
    const at::Tensor weight = at::ones({2}).requires_grad_();
    const at::Tensor buffer = at::full({2}, world.rank());
    torch::jit::Module model("Model");
    model.register_parameter("weight", weight, /*is_buffer=*/false);
    model.register_buffer("buffer", buffer);
    const isograd::DataParallel parallel(model, world, {.broadcast_buffers = broadcast});
    (weight * (world.rank() + 1)).sum().backward();
    expect_close(weight.grad(), at::full({2}, 2));
    expect_close(buffer, at::full({2}, broadcast ? 0 : world.rank()));
  }
}

void check_sampler(const isograd::Group& world) {
  using Indices = std::vector<std::size_t>;
  const auto rank = static_cast<std::size_t>(world.rank());
  isograd::DistributedSampler ordered(10, world, {.shuffle = false});
  expect(ordered.size() == (rank == 0 ? 4U : 3U));
  expect(ordered.next(2) == Indices{rank, rank + 3});

  const isograd::DistributedSamplerOptions options{.shuffle = true, .seed = 5};
  isograd::DistributedSampler sampler(100, world, options);
  sampler.set_epoch(1);
  const Indices share = sampler.next(100).value();
  expect(!sampler.next(1));
  const at::Tensor uses = at::zeros({100});
  for (const std::size_t index : share) {
    uses[static_cast<std::int64_t>(index)] += 1;
  }
  world.all_reduce(uses);
  expect_close(uses, at::ones({100}));

  sampler.reset();
  expect(sampler.next(5) != Indices(share.begin(), share.begin() + 5));
  std::stringstream saved;
  torch::serialize::OutputArchive output;
  sampler.save(output);
  output.save_to(saved);
  torch::serialize::InputArchive input;
  input.load_from(saved);
  isograd::DistributedSampler resumed(100, world, options);
  resumed.load(input);
  expect(resumed.next(5).value() == sampler.next(5).value());
}

void check_batch_norm(const isograd::Group& world) {
  isograd::SyncBatchNorm norm(torch::nn::BatchNormOptions(4).momentum(0.3), world);
  torch::nn::BatchNorm1d alone(torch::nn::BatchNormOptions(4).momentum(0.3));
  norm->to(at::kDouble);
  alone->to(at::kDouble);
  const auto own = [&](const at::Tensor& all) {
    return all.split_with_sizes({1, 2, 3})[world.rank()];
  };
  const at::Tensor all = inputs_of(0).requires_grad_();
  const at::Tensor wanted = alone->forward(all);
  (wanted * targets_of(0)).sum().backward();

  isograd::SyncBatchNormImpl& layer = *norm;
  const at::Tensor input = own(inputs_of(0)).requires_grad_();
  const at::Tensor output = layer.forward(input);
  (output * own(targets_of(0))).sum().backward();
  expect_close(output, own(wanted));
  expect_close(input.grad(), own(all.grad()));
  expect_close(layer.running_var, alone->running_var);
}

}  // namespace

void check_data_parallel(const isograd::Group& world) {
  check_training(world, {});
  check_training(world, {.bucket_bytes = 64,
                         .broadcast_buffers = false,
                         .gradient_as_bucket_view = false,
                         .overlap = true,
                         .shard_parameters = {},
                         .check_drift = false,
                         .check_finite = false});
  check_accumulation(world);
  check_abort_and_track(world);
  check_join(world);
  check_script_module(world);
  check_sampler(world);
  check_batch_norm(world);
}

}  // namespace release

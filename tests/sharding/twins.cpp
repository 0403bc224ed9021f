#include "sharding/twins.h"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/utils.h>

#include <set>

#include "gradients/sharded_gradient.h"

namespace isograd::testing {
namespace {

std::shared_ptr<Stack> seeded(const ShardedTwins::Factory& factory, int seed) {
  torch::manual_seed(seed);
  return factory();
}

/// LibTorch's own optimizers would update a tied parameter twice.
std::vector<at::Tensor> distinct(std::vector<at::Tensor> parameters) {
  std::set<const c10::TensorImpl*> seen;
  std::erase_if(parameters,
                [&](const auto& p) { return !seen.insert(p.unsafeGetTensorImpl()).second; });
  return parameters;
}

DataParallel wrap(const std::shared_ptr<Stack>& model, ShardedOptimizer& optimizer,
                  const Group& world, const Level& level) {
  DataParallelOptions options = level.options;
  if (level.number == 3) {
    options.shard_parameters = model->children();
  }
  return level.number == 1 ? DataParallel(model, world, options)
                           : DataParallel(model, optimizer, options);
}

// A bucket of 1,000 bytes holds one matrix, or two biases.
const std::vector<Level> kLevels{
    {"State", 1},
    {"Gradients", 2},
    {"EarlyGradients", 2, "auto", {.bucket_bytes = 1000, .overlap = false}},
    {"GradientsOnGloo", 2, "gloo", {.bucket_bytes = 1000}},
    {"Parameters", 3, "auto", {.bucket_bytes = 1000, .overlap = false}},
    {"ParametersOnGloo", 3, "gloo", {.bucket_bytes = 1000}}};

}  // namespace

Stack::Stack(const std::vector<std::string>& layers) {
  for (const std::string& name : layers) {
    const auto layer = register_module(name, std::make_shared<Module>());
    layer->register_parameter("weight", at::randn({kWidth, kWidth}) / 10);
    layer->register_parameter("bias", at::randn({kWidth}) / 10);
  }
}

at::Tensor Stack::compute(const std::string& name, const at::Tensor& input) const {
  const at::Tensor weight = (*this)[name + ".weight"];
  return at::linear(input.to(weight.dtype()), weight, (*this)[name + ".bias"]).tanh();
}

at::Tensor Stack::layers(const std::vector<std::string>& names, at::Tensor input) const {
  for (const std::string& name : names) {
    input = gathered(child(name), [&] { return compute(name, input); });
  }
  return input;
}

at::Tensor rows(int rank, int step, std::int64_t count) {
  return at::randn({count, kWidth}, at::detail::createCPUGenerator((1000 * step) + rank + 1));
}

at::Tensor loss_of(const at::Tensor& output) {
  return output.square().sum() / 10;
}

ShardedTwins::ShardedTwins(const Group& world, const Level& level, const Factory& factory,
                           const Training& training)
    : world(world),
      level(level),
      model(seeded(factory, world.rank())),
      reference(seeded(factory, 0)),
      optimizer(training.groups ? training.groups(*model) : Groups{model->parameters()},
                *training.options, world, training.unknown ? training.plain : nullptr),
      plain(training.plain(training.groups ? training.groups(*reference)
                                           : Groups{distinct(reference->parameters())})),
      parallel(wrap(model, optimizer, world, level)),
      exact(world.transport() == "shm") {}

void ShardedTwins::step(const Work& work) {
  model->zero_grad();
  work(*model, world.rank());
  run_reference(work, world.size());
  compare_gradients();
  update();
}

void ShardedTwins::step(const std::vector<std::string>& names) {
  step([&](Stack& net, int rank) { loss_of(net.layers(names, rows(rank, steps))).backward(); });
}

void ShardedTwins::run_reference(const Work& work, double divisor) {
  reference->zero_grad();
  for (int rank = 0; rank < world.size(); ++rank) {
    work(*reference, rank);
  }
  for (const at::Tensor& parameter : distinct(reference->parameters())) {
    if (parameter.grad().defined()) {
      parameter.mutable_grad() = parameter.grad().div(divisor);
    }
  }
}

void ShardedTwins::compare_gradients() const {
  for (const auto& parameter : reference->named_parameters()) {
    SCOPED_TRACE(parameter.key());
    at::Tensor actual = (*model)[parameter.key()].grad();
    ASSERT_EQ(actual.defined(), parameter->grad().defined());
    if (!actual.defined()) {
      continue;
    }
    at::Tensor expected = parameter->grad().to_dense().reshape({-1});
    if (ShardedGradient* sharded = ShardedGradient::of(actual)) {
      const auto [begin, size] = sharded->spec().range(world.rank());
      expected = expected.narrow(0, begin, size);
      actual = sharded->own();
    }
    actual = actual.to_dense().reshape({-1}).to(expected.dtype());
    EXPECT_TRUE(exact ? actual.equal(expected) : actual.allclose(expected, tolerance, tolerance))
        << (actual - expected).abs().max();
  }
}

void ShardedTwins::update() {
  optimizer.step();
  plain->step();
  ++steps;
  const torch::NoGradGuard no_grad;
  gathered(*model, [&] {
    for (const auto& parameter : reference->named_parameters()) {
      const at::Tensor own = (*model)[parameter.key()];
      EXPECT_EQ(own.strides(), parameter->strides()) << parameter.key();
      EXPECT_TRUE(own.allclose(parameter.value(), tolerance, tolerance))
          << parameter.key() << " is off by " << (own - parameter.value()).abs().max();
      parameter->copy_(own);
    }
  });
}

void AtEveryLevel::run(int ranks, const std::function<void(const Group&)>& body) {
  run_ranks({ranks, {{"ISOGRAD_TRANSPORT", GetParam().transport}}}, body);
}

void AtEveryLevel::run(int ranks, const std::vector<std::string>& layers,
                       const std::function<void(ShardedTwins&)>& body,
                       const ShardedTwins::Training& training) {
  run(ranks, [&](const Group& world) {
    ShardedTwins twins(
        world, GetParam(), [&] { return std::make_shared<Stack>(layers); }, training);
    body(twins);
  });
}

INSTANTIATE_TEST_SUITE_P(Sharding, AtEveryLevel, ::testing::ValuesIn(kLevels));
INSTANTIATE_TEST_SUITE_P(Sharding, WithShardedGradients,
                         ::testing::ValuesIn(kLevels.begin() + 1, kLevels.end()));
INSTANTIATE_TEST_SUITE_P(Sharding, WithShardedParameters,
                         ::testing::ValuesIn(kLevels.end() - 2, kLevels.end()));

}  // namespace isograd::testing

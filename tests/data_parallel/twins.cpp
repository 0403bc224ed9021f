#include "data_parallel/twins.h"

#include <ATen/CPUGeneratorImpl.h>
#include <torch/autograd.h>
#include <torch/utils.h>

namespace isograd::testing {
namespace {

std::shared_ptr<Net> seeded(const Twins::Factory& factory, int seed) {
  torch::manual_seed(seed);
  return factory();
}

/// Each tied parameter once.
std::map<std::string, at::Tensor> distinct_parameters(const Net& net) {
  std::map<std::string, at::Tensor> parameters;
  std::set<const c10::TensorImpl*> seen;
  for (const auto& item : net.named_parameters()) {
    if (seen.insert(item.value().unsafeGetTensorImpl()).second) {
      parameters[item.key()] = item.value();
    }
  }
  return parameters;
}

}  // namespace

Net::Net(const std::vector<std::string>& matrices) {
  for (const std::string& name : matrices) {
    register_parameter(name, at::randn({4, 4}) / 2);
  }
}

at::Tensor Net::layer(const std::string& name, const at::Tensor& input) const {
  const at::Tensor matrix = (*this)[name];
  return input.to(matrix.dtype()).mm(matrix).tanh();
}

at::Tensor Net::loss(const std::vector<std::string>& names, at::Tensor input) const {
  for (const std::string& name : names) {
    input = layer(name, input);
  }
  return input.square().sum();
}

at::Tensor batch(int rank, int step, at::IntArrayRef sizes) {
  return at::randn(sizes, at::detail::createCPUGenerator((1000 * step) + rank + 1));
}

Twins::Twins(const Group& world, const DataParallelOptions& options, const Factory& factory)
    : world(world),
      model(seeded(factory, world.rank())),
      reference(seeded(factory, 0)),
      parallel(model, world, options),
      exact(world.transport() == "shm") {}

void Twins::step(const Work& work) {
  model->zero_grad();
  work(*model, world.rank());
  run_reference(work, world.size());
  compare();
  update();
}

void Twins::run_reference(const Work& work, double divisor) {
  reference->zero_grad();
  for (int rank = 0; rank < world.size(); ++rank) {
    work(*reference, rank);
  }
  const torch::NoGradGuard no_grad;
  for (const auto& [name, parameter] : distinct_parameters(*reference)) {
    if (parameter.grad().defined()) {
      parameter.mutable_grad() = parameter.grad().div(divisor);
    }
  }
}

void Twins::compare() const {
  for (const auto& [name, parameter] : distinct_parameters(*reference)) {
    SCOPED_TRACE(name);
    const at::Tensor expected = parameter.grad();
    const at::Tensor actual = (*model)[name].grad();
    ASSERT_EQ(actual.defined(), expected.defined());
    if (!expected.defined()) {
      continue;
    }
    ASSERT_EQ(actual.layout(), expected.layout());
    ASSERT_EQ(actual.dtype(), expected.dtype());
    if (!expected.is_sparse()) {
      EXPECT_EQ(actual.strides(), expected.strides());
    }
    const at::Tensor got = actual.to_dense();
    const at::Tensor wanted = expected.to_dense();
    EXPECT_TRUE(exact ? got.equal(wanted) : got.allclose(wanted, tolerance, tolerance))
        << got << "\ninstead of\n"
        << wanted;
  }
}

void Twins::update() {
  const torch::NoGradGuard no_grad;
  for (const auto& [name, parameter] : distinct_parameters(*reference)) {
    const at::Tensor own = (*model)[name];
    if (own.grad().defined()) {
      // One gradient for both, so that rounding cannot grow from step to step.
      const at::Tensor change = own.grad().to_dense() * 0.25;
      own.sub_(change);
      parameter.sub_(change);
    }
    EXPECT_TRUE(own.equal(parameter)) << name;
  }
}

void Twins::change(const std::function<void(Net&)>& change) {
  for (const auto& net : {model, reference}) {
    torch::manual_seed(7);
    change(*net);
  }
}

void InEveryMode::run(int ranks, const std::function<void(const Group&)>& body) {
  run_ranks({ranks, {{"ISOGRAD_TRANSPORT", GetParam().transport}}}, body);
}

void InEveryMode::run(int ranks, const Twins::Factory& factory,
                      const std::function<void(Twins&)>& body) {
  run(ranks, [&](const Group& world) {
    Twins twins(world, GetParam().options, factory);
    body(twins);
  });
}

void InEveryMode::run(int ranks, const std::vector<std::string>& matrices,
                      const std::function<void(Twins&)>& body) {
  run(ranks, [&] { return std::make_shared<Net>(matrices); }, body);
}

// A bucket of 64 bytes holds one matrix.
INSTANTIATE_TEST_SUITE_P(
    DataParallel, InEveryMode,
    ::testing::Values(Mode{"Deferred", "auto", {.overlap = false}},
                      Mode{"Overlapped", "auto", {.bucket_bytes = 64, .overlap = true}},
                      Mode{
                          "Copies",
                          "auto",
                          {.bucket_bytes = 128, .gradient_as_bucket_view = false, .overlap = true}},
                      Mode{"Gloo", "gloo", {.bucket_bytes = 128}}));

}  // namespace isograd::testing

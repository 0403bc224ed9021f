#include "device/trial.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "comm/device_link.h"
#include "data_parallel/modules.h"

namespace isograd::testing {
namespace {

at::Tensor noise(int seed, at::IntArrayRef sizes) {
  return at::randn(sizes, at::detail::createCPUGenerator(seed + 1));
}

at::Tensor batch_of(int rank, int step) {
  return noise((1000 * step) + rank, {3, 4});
}

}  // namespace

Matrices::Matrices(const std::vector<std::string>& names, c10::Device device, int seed) {
  for (const std::string& name : names) {
    const at::Tensor values = noise(seed += 100, {4, 4}) / 2;
    register_parameter(name, name.starts_with("cpu") ? values : values.to(device));
  }
}

at::Tensor Matrices::layers(const std::vector<std::string>& names, at::Tensor input) const {
  for (const std::string& name : names) {
    const at::Tensor matrix = (*this)[name];
    input = input.to(matrix.device()).mm(matrix).tanh();
  }
  return input;
}

at::Tensor loss_of(const at::Tensor& output) {
  return (output * output).sum();
}

Trial::Trial(const Rank& rank, const std::vector<std::string>& names)
    : rank(rank),
      model(std::make_shared<Matrices>(names, rank.device, rank.world.rank())),
      reference_(names, at::kCPU, 0) {}

void Trial::wrap(const DataParallelOptions& options) {
  reducer = Reducer::create(model_of(model),
                            [world = rank.world] { return Internals::comm(world); }, {options});
  reducer->connect();
}

c10::Stream Trial::communication_stream() const {
  return reducer->comm().device_link()->stream().value();
}

at::Tensor Trial::begin_step() {
  rank.synchronize();
  model->zero_grad();
  return batch_of(rank.world.rank(), ++step_).to(rank.device);
}

void Trial::read_gradients() {
  read_.clear();
  for (const at::Tensor& parameter : model->parameters()) {
    read_.push_back(parameter.grad().defined() ? parameter.grad().clone() : at::Tensor());
  }
}

::testing::AssertionResult Trial::matches(const Work& work, double divisor) const {
  rank.synchronize();
  for (at::Tensor& parameter : reference_.parameters()) {
    parameter.mutable_grad().reset();
  }
  for (int other = 0; other < rank.world.size(); ++other) {
    work(reference_, batch_of(other, step_), other);
  }
  auto read = read_.begin();
  for (const auto& parameter : reference_.named_parameters()) {
    const at::Tensor actual = *read++;
    const at::Tensor sum = parameter->grad();
    if (actual.defined() != sum.defined()) {
      return ::testing::AssertionFailure()
             << "Only one model has a gradient for " << parameter.key();
    }
    if (sum.defined()) {
      const at::Tensor expected = sum / (divisor > 0 ? divisor : rank.world.size());
      if (!actual.cpu().allclose(expected, 1e-4, 1e-5)) {
        return ::testing::AssertionFailure() << parameter.key() << " is\n"
                                             << actual.cpu() << "\ninstead of\n"
                                             << expected;
      }
    }
  }
  return ::testing::AssertionSuccess();
}

void Trial::expect_step(const Work& work, double divisor) {
  work(*model, begin_step(), rank.world.rank());
  read_gradients();
  EXPECT_TRUE(matches(work, divisor));
}

}  // namespace isograd::testing

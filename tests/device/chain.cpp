#include "device/chain.h"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

namespace isograd::testing {

at::Tensor chain_rows(int seed, std::int64_t count) {
  return at::randn({count, Chain::kWidth}, at::detail::createCPUGenerator(seed + 1));
}

torch::optim::SGDOptions chain_options() {
  return torch::optim::SGDOptions(0.05).momentum(0.5);
}

Chain::Chain(c10::Device device, const ChainShape& shape) {
  for (int layer = 0; layer < shape.layers; ++layer) {
    const auto child = register_module(c10::str(layer), std::make_shared<Module>());
    for (int matrix = 0; matrix < shape.matrices; ++matrix) {
      const at::Tensor values = chain_rows((100 * layer) + matrix, kWidth) / 8;
      child->register_parameter(c10::str("weight", matrix), values.to(shape.dtype).to(device));
    }
  }
}

at::Tensor Chain::apply(int layer, const at::Tensor& input) const {
  const std::shared_ptr<Module> child = children().at(layer);
  return gathered(*child, [&] {
    at::Tensor output = input;
    for (const at::Tensor& matrix : child->parameters()) {
      output = output.to(matrix.scalar_type()).mm(matrix).tanh();
    }
    return output;
  });
}

at::Tensor Chain::loss(at::Tensor input, const Probe& probe) const {
  for (int layer = 0; layer < std::ssize(children()); ++layer) {
    input = apply(layer, input);
    if (probe) {
      probe(layer, input);
    }
  }
  return (input * input).sum() / input.size(0);
}

std::vector<at::Tensor> Chain::weights() const {
  std::vector<at::Tensor> copies;
  gathered(*this, [&] {
    for (const at::Tensor& parameter : parameters()) {
      copies.push_back(parameter.detach().cpu().clone());
    }
  });
  return copies;
}

ChainTrainer::ChainTrainer(const Rank& rank, int level, const ChainShape& shape,
                           DataParallelOptions options)
    : model(std::make_shared<Chain>(rank.device, shape)) {
  DataParallel::Recipients recipients = rank.world;
  if (level == 0) {
    optimizer = std::make_unique<torch::optim::SGD>(model->parameters(), chain_options());
  } else {
    auto sharded =
        std::make_unique<ShardedOptimizer>(model->parameters(), chain_options(), rank.world);
    recipients = level > 1 ? DataParallel::Recipients(*sharded) : recipients;
    optimizer = std::move(sharded);
  }
  if (level == 3) {
    options.shard_parameters = model->children();
  }
  parallel.emplace(model, recipients, options);
}

void ChainTrainer::step(const at::Tensor& batch, const Chain::Probe& probe) {
  optimizer->zero_grad();
  model->loss(batch, probe).backward();
  optimizer->step();
}

::testing::AssertionResult are_close(const std::vector<at::Tensor>& actual,
                                     const std::vector<at::Tensor>& expected) {
  for (std::size_t index = 0; index < expected.size(); ++index) {
    if (!actual.at(index).allclose(expected[index], 1e-3, 1e-4)) {
      return ::testing::AssertionFailure() << "Tensor " << index << " is off by "
                                           << (actual[index] - expected[index]).abs().max();
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace isograd::testing

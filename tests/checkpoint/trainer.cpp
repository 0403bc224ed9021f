#include "checkpoint/trainer.h"

#include <isograd/sharded_optimizer.h>
#include <isograd/sharded_parameters.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include <csignal>

namespace isograd::testing {
namespace {

constexpr double kRate = 0.05;
constexpr int kRows = 6;

}  // namespace

Trainer::Trainer() {
  torch::manual_seed(1);
  model = torch::nn::Sequential(torch::nn::Linear(50, 70), torch::nn::Linear(70, 3));
  model->to(at::kDouble);
  optimizer = std::make_unique<torch::optim::Adam>(model->parameters(), kRate);
}

Trainer::Trainer(const Group& world, int level) : Trainer() {
  rank_ = world.rank();
  ranks_ = world.size();
  if (level == 0) {
    parallel_.emplace(model, world);
    return;
  }
  auto sharded = std::make_unique<ShardedOptimizer>(model->parameters(),
                                                    torch::optim::AdamOptions(kRate), world);
  if (level == 1) {
    parallel_.emplace(model, world);
  } else {
    DataParallelOptions options;
    if (level == 3) {
      options.shard_parameters = model->children();
    }
    parallel_.emplace(model, *sharded, options);
  }
  optimizer = std::move(sharded);
}

void Trainer::step(int number) {
  torch::manual_seed(100 + number);
  at::Tensor values = at::randn({kRows, 50}, at::kDouble).chunk(ranks_)[rank_];
  optimizer->zero_grad();
  for (const auto& layer : model->children()) {
    values =
        gathered(*layer, [&] { return layer->as<torch::nn::Linear>()->forward(values); }).sin();
  }
  values.mean().backward();
  optimizer->step();
}

at::Tensor Trainer::weights() const {
  const torch::NoGradGuard no_grad;
  return gathered(*model, [&] {
    std::vector<at::Tensor> flat;
    for (const at::Tensor& parameter : model->parameters()) {
      flat.push_back(parameter.flatten());
    }
    return at::cat(flat);
  });
}

void limit_files(rlim_t bytes, void (*handler)(int)) {
  rlimit limit{};
  ::getrlimit(RLIMIT_FSIZE, &limit);
  limit.rlim_cur = std::min(bytes, limit.rlim_max);
  ::setrlimit(RLIMIT_FSIZE, &limit);
  std::signal(SIGXFSZ, handler);
}

std::filesystem::path fixture() {
  return std::filesystem::path(ISOGRAD_FIXTURES) / "version-1";
}

std::shared_ptr<torch::nn::Module> fixture_model() {
  auto model = std::make_shared<torch::nn::Module>();
  const auto child = [&](const char* name) {
    return model->register_module(name, std::make_shared<torch::nn::Module>());
  };
  const at::Tensor tied = child("embed")->register_parameter("weight", at::full({13, 5}, -1.0F));
  const auto head = child("head");
  head->register_parameter("weight", tied);
  head->register_parameter("bias", at::full({13}, -1.0F));
  child("table")->register_buffer("weight", at::zeros({41, 100}, at::kByte));
  model->register_buffer("seen", at::full({}, -1, at::kLong));
  return model;
}

std::set<std::filesystem::path> tree_of(const std::filesystem::path& folder) {
  return {std::filesystem::recursive_directory_iterator(folder), {}};
}

}  // namespace isograd::testing

// What the manual's blocks of C++ take for granted.

#include <isograd/isograd.h>
#include <torch/torch.h>

#include <chrono>
#include <iostream>

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

struct Context {
  struct Batch {
    at::Tensor data;
    at::Tensor target;
    std::int64_t tokens;
  };

  static torch::nn::Sequential make_model();
  static at::Tensor loss(const at::Tensor& output, const at::Tensor& target);
  static at::Tensor summed_loss(const Batch& batch);
  static at::Tensor loss_of(torch::nn::Sequential& model, int replica);

  int argc;
  char** argv;
  bool is_trainer;
  std::int64_t step;
  std::filesystem::path path;
  isograd::Group world;
  torch::nn::Sequential model;
  std::shared_ptr<torch::nn::LinearImpl> block1, block2;
  torch::optim::AdamWOptions options;
  isograd::ShardedOptimizer optimizer;
  isograd::DataParallel parallel;
  at::Tensor x, y, total, weights;
  std::vector<Batch> batches, micro_batches;
  std::unique_ptr<std::vector<Batch>> loader;
};

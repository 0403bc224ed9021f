#pragma once

#include <isograd/data_parallel.h>
#include <isograd/group.h>
#include <sys/resource.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/optim/optimizer.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <set>
#include <string>

namespace isograd::testing {

/// Trains two layers with Adam, on a global batch that does not depend on the number of ranks.
class Trainer {
 public:
  /// Level 0 shards nothing.
  Trainer(const Group& world, int level);
  /// Alone.
  Trainer();

  void step(int number);
  /// Collective. A copy of all parameters, flat.
  [[nodiscard]] at::Tensor weights() const;

  torch::nn::Sequential model;
  std::unique_ptr<torch::optim::Optimizer> optimizer;

 private:
  std::optional<DataParallel> parallel_;
  int rank_ = 0;
  int ranks_ = 1;
};

/// The checkpoint that tests/checkpoint/fixtures/make.py saved.
std::filesystem::path fixture();

/// The fixture's model, with other values.
std::shared_ptr<torch::nn::Module> fixture_model();

/// Has a write beyond `bytes` in any file call `handler`, and then fail.
void limit_files(rlim_t bytes, void (*handler)(int));

/// Everything under `folder`.
std::set<std::filesystem::path> tree_of(const std::filesystem::path& folder);

}  // namespace isograd::testing

#pragma once

#include <ATen/ATen.h>
#include <isograd/isograd.h>
#include <torch/nn/module.h>
#include <torch/optim.h>

#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <string>
#include <vector>

#include "support/checkpoint.h"
#include "support/ranks.h"

namespace isograd::testing {

/// A matrix of this width has a slice on each of three ranks.
inline constexpr std::int64_t kWidth = 100;

/// A module that is only its tensors and children, whose sharded parameters can be called.
struct Stack : torch::nn::Module {
  /// A child with a `weight` and a `bias` for each name.
  explicit Stack(const std::vector<std::string>& layers = {});

  at::Tensor operator[](const std::string& name) const { return named_parameters()[name]; }
  [[nodiscard]] const Module& child(const std::string& name) const {
    return *named_children()[name];
  }
  /// `tanh(linear(input))` of the child `name`, with no gathering.
  [[nodiscard]] at::Tensor compute(const std::string& name, const at::Tensor& input) const;
  /// Calls each of the children in turn.
  [[nodiscard]] at::Tensor layers(const std::vector<std::string>& names, at::Tensor input) const;
};

/// Values that differ for each rank, step and element.
at::Tensor rows(int rank, int step, std::int64_t count = 3);
at::Tensor loss_of(const at::Tensor& output);

struct Level {
  std::string name;
  /// What is sharded: 1 the state, 2 the gradients too, 3 the parameters of each child too.
  int number = 1;
  std::string transport = "auto";
  DataParallelOptions options;

  friend std::ostream& operator<<(std::ostream& out, const Level& l) { return out << l.name; }
};

/// A sharded model, and its plain twin in the same process, which sees every rank's batches.
class ShardedTwins {
 public:
  using Factory = std::function<std::shared_ptr<Stack>()>;
  using Work = std::function<void(Stack&, int rank)>;
  using Groups = std::vector<torch::optim::OptimizerParamGroup>;
  struct Training {
    std::shared_ptr<torch::optim::OptimizerOptions> options;
    ShardedOptimizer::Factory plain;
    /// Whether the sharded optimizer needs `plain` too.
    bool unknown = false;
    /// By default, one group of all parameters.
    std::function<Groups(Stack&)> groups;
  };

  template <typename Optimizer, typename Options>
  static Training with(const Options& options) {
    return {std::make_shared<Options>(options),
            [=](const Groups& groups) { return std::make_unique<Optimizer>(groups, options); }};
  }
  /// Unlike Adam, it shows a wrong scale.
  static Training momentum() {
    return with<torch::optim::SGD>(torch::optim::SGDOptions(0.05).momentum(0.5).weight_decay(0.1));
  }

  /// The ranks seed `factory` differently, so only a broadcast makes them equal.
  ShardedTwins(const Group& world, const Level& level, const Factory& factory,
               const Training& training = momentum());

  /// Clears the gradients, runs `work` on both, compares the gradients, and updates.
  void step(const Work& work);
  /// A step through the named children.
  void step(const std::vector<std::string>& names);
  /// Accumulates every rank's `work` in the twin, and divides once.
  void run_reference(const Work& work, double divisor);
  /// Which exist, and this rank's values.
  void compare_gradients() const;
  /// Steps both optimizers and compares the weights, and then removes their difference.
  void update();

  const Group world;
  const Level level;
  const std::shared_ptr<Stack> model;
  const std::shared_ptr<Stack> reference;
  ShardedOptimizer optimizer;
  const std::unique_ptr<torch::optim::Optimizer> plain;
  DataParallel parallel;
  int steps = 0;
  /// Whether gradients must be bit-identical.
  bool exact;
  double tolerance = 1e-5;
};

class AtEveryLevel : public ::testing::TestWithParam<Level> {
 protected:
  static void run(int ranks, const std::function<void(const Group&)>& body);
  static void run(int ranks, const std::vector<std::string>& layers,
                  const std::function<void(ShardedTwins&)>& body,
                  const ShardedTwins::Training& training = ShardedTwins::momentum());
};
class WithShardedGradients : public AtEveryLevel {};
class WithShardedParameters : public AtEveryLevel {};

}  // namespace isograd::testing

#pragma once

#include <ATen/ATen.h>
#include <isograd/isograd.h>
#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "support/checkpoint.h"
#include "support/ranks.h"

namespace isograd::testing {

/// A module that is only its tensors and children. Tests write the forward pass as they need it.
struct Net : torch::nn::Module {
  /// One trainable 4 x 4 matrix for each name.
  explicit Net(const std::vector<std::string>& matrices = {});
  at::Tensor operator[](const std::string& name) const { return named_parameters()[name]; }
  /// `tanh(input @ matrix)`.
  [[nodiscard]] at::Tensor layer(const std::string& name, const at::Tensor& input) const;
  /// The sum of squares of `input` after the named layers.
  [[nodiscard]] at::Tensor loss(const std::vector<std::string>& names, at::Tensor input) const;
};

/// Values that differ for each rank, step and element.
at::Tensor batch(int rank, int step, at::IntArrayRef sizes = {3, 4});

/// A way to run data parallel. Every scenario must hold in each.
struct Mode {
  std::string name;
  std::string transport;
  DataParallelOptions options;

  friend std::ostream& operator<<(std::ostream& out, const Mode& mode) { return out << mode.name; }
};

/// A wrapped model, and its twin in the same process, which sees every rank's batches.
class Twins {
 public:
  using Factory = std::function<std::shared_ptr<Net>()>;
  /// Runs one rank's forward and backward passes.
  using Work = std::function<void(Net&, int rank)>;

  /// The ranks seed `factory` differently, so only a broadcast makes them equal.
  Twins(const Group& world, const DataParallelOptions& options, const Factory& factory);

  /// Clears the gradients, runs `work` on both, compares, and updates the weights.
  void step(const Work& work);
  /// Accumulates every rank's `work` in the twin, and divides once.
  void run_reference(const Work& work, double divisor);
  /// Compares gradients: which exist, their layouts and their values.
  void compare() const;
  void update();
  /// Applies `change` to both models, with equal random numbers.
  void change(const std::function<void(Net&)>& change);

  Group world;
  std::shared_ptr<Net> model;
  std::shared_ptr<Net> reference;
  DataParallel parallel;
  /// Whether values must be bit-identical. It starts true on shared memory.
  bool exact;
  double tolerance = 1e-5;
};

class InEveryMode : public ::testing::TestWithParam<Mode> {
 protected:
  static void run(int ranks, const std::function<void(const Group&)>& body);
  static void run(int ranks, const Twins::Factory& factory,
                  const std::function<void(Twins&)>& body);
  static void run(int ranks, const std::vector<std::string>& matrices,
                  const std::function<void(Twins&)>& body);
};

}  // namespace isograd::testing

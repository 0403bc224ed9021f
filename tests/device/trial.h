#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "device/rig.h"
#include "gradients/reducer.h"

namespace isograd::testing {

/// Matrices of 4 x 4, which take 64 bytes each.
struct Matrices : torch::nn::Module {
  /// A name that starts with "cpu" stays there.
  Matrices(const std::vector<std::string>& names, c10::Device device, int seed);

  at::Tensor operator[](const std::string& name) const { return named_parameters()[name]; }
  /// `tanh(input @ matrix)` for each name in turn, on the current stream.
  [[nodiscard]] at::Tensor layers(const std::vector<std::string>& names, at::Tensor input) const;
};

at::Tensor loss_of(const at::Tensor& output);

/// A wrapped model on a device, and its twin on the CPU, which sees every rank's batches.
class Trial {
 public:
  /// Runs one rank's forward and backward passes.
  using Work = std::function<void(const Matrices&, const at::Tensor& batch, int rank)>;

  Trial(const Rank& rank, const std::vector<std::string>& names);

  /// On the current stream.
  void wrap(const DataParallelOptions& options);
  [[nodiscard]] c10::Stream communication_stream() const;

  /// Waits for the device, clears the gradients, and returns this rank's new batch.
  at::Tensor begin_step();
  /// Copies the gradients on the current stream, as an optimizer would read them.
  void read_gradients();
  /// Whether what was read is the ranks' sum for `work`, divided by `divisor` or their number.
  [[nodiscard]] ::testing::AssertionResult matches(const Work& work, double divisor = 0) const;
  /// All three of the above, on the current stream.
  void expect_step(const Work& work, double divisor = 0);

  const Rank rank;
  const std::shared_ptr<Matrices> model;
  std::shared_ptr<Reducer> reducer;

 private:
  const Matrices reference_;
  int step_ = 0;
  std::vector<at::Tensor> read_;
};

}  // namespace isograd::testing

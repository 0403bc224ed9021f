#pragma once

#include <isograd/isograd.h>
#include <torch/torch.h>

#include <cstdint>
#include <memory>

namespace isograd::testing {

/// A model with dropout, a batch norm, and a layer that only some micro-batches use.
class ElasticModel : public torch::nn::Module {
 public:
  /// The same weights in every process.
  ElasticModel();

  [[nodiscard]] Loss loss_of(std::int64_t step, std::int64_t index);
  [[nodiscard]] std::vector<std::shared_ptr<torch::nn::Module>> units() const;
  /// Collective at level 3. Of all bits of the weights and the buffers.
  [[nodiscard]] std::uint64_t checksum() const;

 private:
  torch::nn::Linear first_{nullptr};
  torch::nn::Linear second_{nullptr};
  torch::nn::Linear rare_{nullptr};
  torch::nn::BatchNorm1d norm_{nullptr};
};

/// Lowers the learning rate after each step.
struct Decay {
  void step();
  [[nodiscard]] c10::IValue state_dict() const { return steps; }
  void load_state_dict(const c10::IValue& state) { steps = state.toInt(); }

  torch::optim::Optimizer& optimizer;
  std::int64_t steps = 0;
};

/// What a user would write.
struct ElasticProgram {
  explicit ElasticProgram(ElasticOptions options);

  /// Returns the loss.
  float step();

  std::shared_ptr<ElasticModel> model = std::make_shared<ElasticModel>();
  torch::optim::AdamW optimizer{model->parameters(), 0.01};
  Decay decay{optimizer};
  std::unique_ptr<ElasticTrainer> trainer;
};

}  // namespace isograd::testing

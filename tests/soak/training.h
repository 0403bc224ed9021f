#pragma once

#include <isograd/isograd.h>

#include <memory>
#include <optional>

#include "base/settings.h"
#include "support/ranks.h"

namespace isograd::testing {

/// Whether the soaks run at full length, which takes longer than CTest allows.
inline const bool kIsLong = variable("ISOGRAD_SOAK") == "1";

enum class Way : std::uint8_t { Plain, Overlapped, ShardedGradients, ShardedParameters, Pipeline };
inline constexpr int kWays = 5;

/// Trains a model whose weights are known after any number of steps, on an even number of ranks.
class Training {
 public:
  /// Collective. Each of two layers has `elements` weights.
  Training(const Group& world, Way way, std::int64_t elements);

  /// Collective. Fails the test if this rank's weights are then wrong.
  void step();

 private:
  struct Layer;

  const Group world_;
  std::vector<std::shared_ptr<Layer>> layers_;
  std::optional<Pipeline> pipeline_;
  std::unique_ptr<torch::optim::Optimizer> optimizer_;
  std::optional<DataParallel> parallel_;
  int steps_ = 0;
  double distance_ = 0;
};

}  // namespace isograd::testing

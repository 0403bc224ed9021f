#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "sharding/gatherer.h"

namespace isograd {

/// Keeps some units gathered while it lives.
class Gathering {
 public:
  using Target = std::pair<std::shared_ptr<Gatherer>, std::size_t>;

  /// The units that have any of `parameters`, or only that of `module` if it is a listed one.
  static std::vector<Target> targets_of(std::span<const at::Tensor> parameters, const void* module);

  /// Collective, unless there are no targets.
  explicit Gathering(const std::vector<Target>& targets);
  Gathering(const Gathering&) = delete;
  Gathering& operator=(const Gathering&) = delete;
  ~Gathering();

  /// `output`, or a copy if it is a view of sharded weights, which are about to be released.
  static at::Tensor lasting(const at::Tensor& output);
  /// As `Gatherer::leave`.
  void end(std::span<const at::Tensor> outputs, SplitWeights::Changes changes);

 private:
  std::vector<std::pair<std::shared_ptr<Gatherer>, Gatherer::Visit>> visits_;
};

}  // namespace isograd

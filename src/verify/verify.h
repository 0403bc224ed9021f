#pragma once

#include <isograd/verify.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "comm/channel.h"
#include "gradients/model.h"

namespace isograd::verification {

/// A new model of the user's, with the user's functions bound to it. Its synchronised batch norms
/// are in evaluation mode, because a replica's loss would otherwise depend on the others' batches.
class Specimen {
 public:
  virtual ~Specimen() = default;

  [[nodiscard]] virtual const Model& model() const = 0;
  /// Puts all but the batch norms in evaluation mode.
  virtual void stop_dropout() = 0;
  virtual Loss loss(int replica) = 0;
  /// Collective. The distributed forward and backward.
  virtual void step() = 0;
  /// Steps the optimizer that `step` gave, or else a new one over `parameters`.
  virtual void update(const std::vector<at::Tensor>& parameters) = 0;
};

struct Request {
  std::function<std::unique_ptr<Specimen>()> make;
  /// Whether `Specimen::step` is the user's, which may draw random numbers in any order.
  bool has_own_step = false;
  std::optional<int> replicas;
  std::optional<double> tolerance;
};

/// As `isograd::verify`.
Verification verify(const Request& request, Channel& channel);

/// For a step that has given an optimizer when there is none to compare it with.
[[noreturn]] void refuse_lone_optimizer();

}  // namespace isograd::verification

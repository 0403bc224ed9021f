#pragma once

#include <isograd/verify.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "comm/communicator.h"
#include "gradients/model.h"

namespace isograd::verification {

/// A new model of the user's, with the user's functions bound to it. Its synchronised batch norms
/// are in evaluation mode, because a replica's loss would otherwise depend on the others' batches.
class ModelUnderTest {
 public:
  virtual ~ModelUnderTest() = default;

  [[nodiscard]] virtual const Model& model() const = 0;
  /// Sets the rates of torch's own dropout, recurrent and attention layers to zero.
  virtual void zero_dropout() = 0;
  /// Puts all but the batch norms and recurrent layers in evaluation mode.
  virtual void stop_training() = 0;
  virtual Loss loss(int replica) = 0;
  /// Collective. The distributed forward and backward. Returns whether the step returned an
  /// optimizer.
  virtual bool step() = 0;
  /// Steps the optimizer that the step returned, or else a new one over `parameters`.
  virtual void update(const std::vector<at::Tensor>& parameters) = 0;
};

struct VerifyArguments {
  std::function<std::unique_ptr<ModelUnderTest>()> make;
  /// Whether the user gave a step function. Without one, a replica must be one rank.
  bool has_own_step = false;
  std::optional<int> replicas;
  std::optional<double> tolerance;
};

/// As `isograd::verify`.
Verification verify(const VerifyArguments& arguments, Communicator& comm);

/// For a step that returned an optimizer, although the user gave no factory for the reference's.
[[noreturn]] void refuse_lone_optimizer();
/// For a step that has left a synchronised batch norm in training mode.
[[noreturn]] void refuse_synchronised_norm();

}  // namespace isograd::verification

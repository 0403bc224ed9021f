#pragma once

#include <isograd/verify.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "gradients/model.h"

namespace isograd::verification {

/// What error messages call the collectives of `verify`.
inline constexpr const char* kPurpose = "verify";

/// What a rank has of a tensor that is divided among ranks.
struct LocalPart {
  at::Tensor tensor;
  /// For each element of `tensor`, its index in the whole. Flat, and on the CPU. Undefined if
  /// `tensor` is the whole.
  at::Tensor elements;
};

struct StepReport {
  /// Whether the step returned an optimizer.
  bool has_optimizer = false;
  /// The norm that it returned, if any.
  at::Tensor norm;
};

/// Is told a parameter's name, and the tensor that stands for it during backward.
using GradientWatcher = std::function<void(const std::string&, const at::Tensor&)>;

/// A new model of the user's, with the user's functions bound to it. Its synchronised batch norms
/// are in evaluation mode, because a replica's loss would otherwise depend on the others' batches.
class ModelUnderTest {
 public:
  virtual ~ModelUnderTest() = default;

  [[nodiscard]] virtual const Model& model() const = 0;
  /// The tensor that is now in the place of the parameter that had this name when the model was
  /// made. Undefined if none had it.
  [[nodiscard]] virtual at::Tensor parameter(const std::string& name) const = 0;
  /// Empty unless `tensor` is a DTensor. Collective over its mesh if it is a partial sum.
  [[nodiscard]] virtual std::optional<LocalPart> local_part(const at::Tensor& tensor) const = 0;
  /// Has `watcher` called, perhaps on autograd's threads, whenever a parameter gets a gradient.
  virtual void watch_gradients(GradientWatcher watcher) = 0;
  /// Sets the rates of torch's own dropout, recurrent and attention layers to zero.
  virtual void zero_dropout() = 0;
  /// Puts all but the batch norms and recurrent layers in evaluation mode.
  virtual void stop_training() = 0;
  virtual Loss loss(int batch) = 0;
  /// Collective. The distributed forward and backward, and any clipping.
  virtual StepReport step() = 0;
  /// Steps the optimizer that the step returned, or else a new one over `parameters`.
  virtual void update(const std::vector<at::Tensor>& parameters) = 0;
};

using ModelFactory = std::function<std::unique_ptr<ModelUnderTest>()>;

struct VerifyArguments {
  ModelFactory make;
  /// If this is null, `make` also makes the step's model.
  ModelFactory make_parallel;
  detail::VerifySettings settings;
};

/// As `isograd::verify`.
Verification verify(const VerifyArguments& arguments, Communicator& comm);

/// For a step that returned an optimizer, although the user gave no factory for the reference's.
[[noreturn]] void refuse_lone_optimizer();
/// For a step that has left a synchronised batch norm in training mode.
[[noreturn]] void refuse_synchronised_norm();

}  // namespace isograd::verification

#pragma once

#include <ATen/core/Tensor.h>
#include <isograd/verify.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/communicator.h"
#include "gradients/model.h"
#include "verify/measures.h"
#include "verify/pieces.h"
#include "verify/reference.h"
#include "verify/report.h"
#include "verify/step_model.h"
#include "verify/verify.h"

namespace isograd::verification {

enum class Dropout : std::uint8_t { On, ZeroRates, Evaluation };

/// Takes one distributed step, and compares its gradients, its norm and its weights with a
/// `ReferenceRun`. Parameters go by their index in the whole model's `ParameterSnapshot`.
class StepComparison {
 public:
  /// Collective. Gives two models the same values, and computes the reference.
  StepComparison(const VerifyArguments& arguments, Communicator& comm, int replicas,
                 Dropout dropout);
  StepComparison(const StepComparison&) = delete;
  StepComparison& operator=(const StepComparison&) = delete;
  ~StepComparison();

  /// Collective.
  [[nodiscard]] bool is_random();
  /// Whether one process has a gradient for the parameter of this name.
  [[nodiscard]] bool uses(const std::string& name) const;
  /// Collective. Call it once.
  std::vector<Difference> run();

 private:
  /// What the step has made of one parameter.
  struct Outcome {
    /// This rank's copies whose update is checked.
    std::vector<at::Tensor> updated;
    /// This rank's pieces of the gradient, as they were before clipping.
    std::vector<Piece> pieces;
    /// How many ranks have the gradient, and how many have each of its elements.
    std::int64_t ranks = 0;
    std::int64_t copies = 0;
    bool copies_agree = true;
    bool is_wrong_on_any_rank = false;
    /// The gradient for the reference's update. Where the step's is right, it is that one, because
    /// Adam would turn a rounding difference in a tiny gradient into a full-sized update.
    at::Tensor trusted;
    /// The norm of all ranks' pieces together, with each element counted once.
    double norm = 0;
  };

  [[nodiscard]] std::size_t size() const { return snapshot_.parameters().size(); }
  [[nodiscard]] Tolerance gradient_tolerance() const;
  /// What clipping multiplies the gradients by if they have this norm.
  [[nodiscard]] double clipping_factor(double norm) const;
  /// Collective.
  bool on_any_rank(bool fact);
  /// Collective. The sum over the ranks of one number for each parameter.
  template <typename NumberOf>
  std::vector<std::int64_t> sum_over_ranks(NumberOf number_of);

  void make_models(Dropout dropout);
  void share_values();
  /// Checks that all ranks have computed the same reference. If the loss chose its batch by rank,
  /// each rank could otherwise pass against a reference of its own.
  void compare_references();

  void read_gradients(const StepReport& report);
  void compare_gradients();
  /// Collective. Returns the gradient if it needs a diagnosis.
  std::optional<View> compare_gradient(std::size_t index);
  [[nodiscard]] std::optional<Finding> judge(std::size_t index, const View& actual) const;
  void diagnose_gradients(std::map<std::size_t, WrongGradient> wrong);
  /// Returns the norm by which the reference is to clip.
  double compare_norm(const at::Tensor& reported);
  /// The reference's gradients are multiplied by `factor` first.
  void compare_weights(double factor);
  [[nodiscard]] Diagnosis diagnose_weight(std::size_t index, const View& actual) const;

  const VerifyArguments& arguments_;
  Communicator& comm_;
  const int replicas_;
  /// Whether a replica is several ranks, so that a rank may have no use for a parameter.
  const bool shares_replicas_;
  std::unique_ptr<ModelUnderTest> single_process_;
  std::unique_ptr<ModelUnderTest> distributed_;
  /// The whole model's parameters, and their values before the step.
  ParameterSnapshot snapshot_;
  std::vector<at::Tensor> before_;
  std::vector<at::Tensor> device_state_;
  std::optional<StepModel> step_model_;
  std::optional<ReferenceRun> reference_;
  /// The least precise dtype in which either model computes or reduces its gradients.
  at::ScalarType dtype_ = at::kDouble;
  std::vector<Outcome> outcomes_;
  bool is_norm_wrong_on_any_rank_ = false;
  Findings findings_;
};

}  // namespace isograd::verification

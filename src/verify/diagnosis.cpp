#include "verify/diagnosis.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_pinv.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <iomanip>
#include <optional>

#include "base/text.h"
#include "verify/measures.h"

namespace isograd::verification {
namespace {

using Cause = Difference::Cause;
using Verdict = std::optional<Diagnosis>;

/// Each public function computes the gradient that one common fault would give, and returns a
/// diagnosis if the wrong gradient matches it.
class FaultMatcher {
 public:
  explicit FaultMatcher(const Evidence& evidence)
      : facts_(evidence), count_(static_cast<int>(evidence.weights.size())) {}

  [[nodiscard]] Verdict one_share_alone() const {
    for (int replica = 0; replica < count_ && count_ > 1; ++replica) {
      const at::Tensor own = facts_.replicas[replica];
      if (!fits(own) && !fits(own / count_) && !fits(own * facts_.weights[replica])) {
        continue;
      }
      if (!facts_.ranks_agree) {
        return Diagnosis{Cause::NeverReduced,
                         text("It was never reduced: it comes from the batch of ", who(replica),
                              " alone. Look for a forward that bypasses the wrapper, a last pass "
                              "under no_sync, or a parameter that the wrapper does not know.")};
      }
      if (facts_.replicas.count_nonzero().item<int>() == own.count_nonzero().item<int>()) {
        continue;  // No other replica has a share to miss.
      }
      return Diagnosis{
          Cause::RankMissing,
          count_ == 2 ? lacks(1 - replica) : text("It has only the share of ", who(replica), ".")};
    }
    return std::nullopt;
  }

  [[nodiscard]] Verdict summed() const {
    if (count_ == 1 || (!fits(facts_.replicas.sum(0)) && !fits(facts_.expected * count_))) {
      return std::nullopt;
    }
    return Diagnosis{Cause::Summed,
                     text("It was summed instead of averaged. Divide by ", count_, ".")};
  }

  [[nodiscard]] Verdict counts_ignored() const {
    if (!fits(facts_.replicas.mean(0))) {
      return std::nullopt;
    }
    return Diagnosis{Cause::UnequalCounts,
                     "The batches have unequal sample counts, but were averaged alike. Sum each "
                     "loss, and call count_samples."};
  }

  [[nodiscard]] Verdict share_missing() const {
    for (int replica = 0; replica < count_ && count_ > 1; ++replica) {
      const double weight = facts_.weights[replica];
      const at::Tensor rest = facts_.expected - (facts_.replicas[replica] * weight);
      if (fits(rest) || fits(rest / (1 - weight))) {
        return Diagnosis{Cause::RankMissing, lacks(replica)};
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] Verdict use_missing() const {
    const at::Tensor factors = factors_of(facts_.uses);
    if (!factors.defined()) {
      return std::nullopt;
    }
    const at::Tensor present = factors.round().clamp(0, 1);
    if (present.max().item<double>() == 0 || !fits(present.matmul(facts_.uses))) {
      return std::nullopt;
    }
    return Diagnosis{Cause::StageMissing, text("The model uses it in ", present.numel(),
                                               " places, and the share of place ",
                                               present.argmin().item<std::int64_t>() + 1,
                                               " is missing. Sum it over all stages that use it.")};
  }

  [[nodiscard]] Verdict scaled() const {
    const at::Tensor factor = factors_of(facts_.expected.unsqueeze(0));
    if (!factor.defined() || !fits(facts_.expected * factor)) {
      return std::nullopt;
    }
    return Diagnosis{Cause::Scaled, text("It is ", std::setprecision(3), factor.item<double>(),
                                         " times what it should be.")};
  }

  [[nodiscard]] Verdict weighted_otherwise() const {
    const at::Tensor factors = factors_of(facts_.replicas);
    if (!factors.defined() || factors.min().item<double>() <= 0 ||
        !fits((factors / factors.sum()).matmul(facts_.replicas))) {
      return std::nullopt;
    }
    const auto most = (factors - at::tensor(facts_.weights)).argmax().item<int>();
    return Diagnosis{
        Cause::UnequalCounts,
        text("The batches were weighted by other sample counts: that of ", who(most), " by ",
             std::setprecision(3), factors[most].item<double>(), " instead of ",
             facts_.weights[most], ". If that is meant, have the loss return its count.")};
  }

 private:
  /// Whether the wrong gradient is within rounding of `guess`, and much closer to it than to the
  /// right one.
  [[nodiscard]] bool fits(const at::Tensor& guess) const {
    const double rest = norm_of(facts_.actual - guess);
    return rest <= 2 * facts_.tolerance * norm_of(guess) &&
           rest <= norm_of(facts_.actual - facts_.expected) / 4;
  }

  /// The coefficients of the combination of `rows` that is closest to the wrong gradient. Undefined
  /// if there are so many rows that every gradient would match.
  [[nodiscard]] at::Tensor factors_of(const at::Tensor& rows) const {
    return rows.defined() && rows.size(0) < rows.size(1)
               ? facts_.actual.matmul(at::linalg_pinv(rows))
               : at::Tensor();
  }

  [[nodiscard]] std::string who(int replica) const {
    return text(facts_.has_stages ? "replica " : "rank ", replica);
  }

  [[nodiscard]] std::string lacks(int replica) const {
    return text("The share of ", who(replica), " is missing.");
  }

  const Evidence& facts_;
  const int count_;
};

}  // namespace

Diagnosis diagnose(const Evidence& evidence) {
  const FaultMatcher matcher(evidence);
  // Faults with fewer free parameters come first, since the others match more easily by chance.
  for (const auto guess :
       {&FaultMatcher::one_share_alone, &FaultMatcher::summed, &FaultMatcher::counts_ignored,
        &FaultMatcher::share_missing, &FaultMatcher::use_missing, &FaultMatcher::scaled,
        &FaultMatcher::weighted_otherwise}) {
    if (const Verdict verdict = (matcher.*guess)()) {
      return *verdict;
    }
  }
  return {Cause::Unknown,
          "The numbers show no usual cause. Check that both runs get the same batches, and that "
          "no layer mixes the samples of a batch that the step splits."};
}

}  // namespace isograd::verification

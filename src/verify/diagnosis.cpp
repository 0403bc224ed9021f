#include "verify/diagnosis.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_pinv.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <optional>
#include <vector>

#include "base/text.h"
#include "verify/measures.h"

namespace isograd::verification {
namespace {

using Cause = Difference::Cause;
using Verdict = std::optional<Diagnosis>;

/// The sizes above 1 of equal groups into which `ranks` can be divided.
std::vector<int> group_sizes(std::int64_t ranks) {
  std::vector<int> sizes;
  for (int size = 2; size <= ranks; ++size) {
    if (ranks % size == 0) {
      sizes.push_back(size);
    }
  }
  return sizes;
}

/// The norms that come of counting some gradients once for each of several ranks that have them.
std::vector<double> norms_with_repeats(const NormEvidence& evidence) {
  std::vector<double> norms;
  for (const auto& [copies, squares] : evidence.squares) {
    for (const int times : group_sizes(copies)) {
      // Only the gradients with this many copies are repeated.
      norms.push_back(std::sqrt(std::pow(evidence.expected, 2) + ((times - 1) * squares)));
      // Or all ranks of a group add what they have, and so repeat the others in proportion.
      double sum = 0;
      for (const auto& [other_copies, other_squares] : evidence.squares) {
        sum += static_cast<double>(std::max<std::int64_t>(other_copies * times / copies, 1)) *
               other_squares;
      }
      norms.push_back(std::sqrt(sum));
    }
  }
  return norms;
}

/// Each public function computes the gradient that one common fault would give, and returns a
/// diagnosis if the wrong gradient matches it.
class FaultMatcher {
 public:
  explicit FaultMatcher(const Evidence& evidence)
      : facts_(evidence),
        count_(static_cast<int>(evidence.weights.numel()) / evidence.microbatches),
        terms_((evidence.batches * evidence.weights.unsqueeze(1)).unflatten(0, {count_, -1})),
        weights_(evidence.weights.view({count_, -1}).sum(1)),
        replicas_((terms_.sum(1) / weights_.unsqueeze(1)).nan_to_num()) {}

  [[nodiscard]] Verdict one_share_alone() const {
    for (int replica = 0; replica < count_ && count_ > 1; ++replica) {
      const at::Tensor own = replicas_[replica];
      if (!fits(own) && !fits(own / count_) && !fits(own * weights_[replica])) {
        continue;
      }
      if (!facts_.ranks_agree) {
        return Diagnosis{Cause::NeverReduced,
                         text("It was never reduced: it comes from the batch of ", who(replica),
                              " alone. Look for a forward that bypasses the wrapper, a last pass "
                              "under no_sync, or a parameter that the wrapper does not know.")};
      }
      if (replicas_.count_nonzero().item<int>() == own.count_nonzero().item<int>()) {
        continue;  // No other replica has a share to miss.
      }
      return Diagnosis{
          Cause::RankMissing,
          count_ == 2 ? lacks(1 - replica) : text("It has only the share of ", who(replica), ".")};
    }
    return std::nullopt;
  }

  [[nodiscard]] Verdict summed() const {
    if (count_ == 1 || (!fits(replicas_.sum(0)) && !fits(facts_.expected * count_))) {
      return std::nullopt;
    }
    return Diagnosis{Cause::Summed,
                     text("It was summed instead of averaged. Divide by ", count_, ".")};
  }

  /// A sum over `n` ranks multiplies what they have already summed by `n`.
  [[nodiscard]] Verdict summed_again() const {
    const at::Tensor microbatches = terms_.sum(0);
    for (const int ranks : group_sizes(count_ * facts_.ranks_per_replica)) {
      at::Tensor guess = microbatches[0];
      for (int index = 1; index < facts_.microbatches; ++index) {
        guess = (guess * ranks) + microbatches[index];
      }
      if (fits(guess)) {
        return Diagnosis{
            Cause::SummedAgain,
            text("What had accumulated was summed over ", ranks,
                 " ranks again with each micro-batch, so the first counts ",
                 std::pow(ranks, facts_.microbatches - 1),
                 " times. Sum each gradient before it is added to .grad, or sum .grad only once.")};
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] Verdict counts_ignored() const {
    if (!fits(facts_.batches.mean(0)) && !fits(replicas_.mean(0))) {
      return std::nullopt;
    }
    return Diagnosis{Cause::UnequalCounts,
                     "The batches have unequal sample counts, but were averaged alike. Sum each "
                     "loss, and call count_samples."};
  }

  [[nodiscard]] Verdict share_missing() const {
    for (int replica = 0; replica < count_ && count_ > 1; ++replica) {
      const at::Tensor rest = facts_.expected - terms_[replica].sum(0);
      if (fits(rest) || fits(rest / (1 - weights_[replica]))) {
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

  [[nodiscard]] Verdict partial_not_summed() const {
    if (!facts_.mean_of_copies.defined()) {
      return std::nullopt;
    }
    for (const int ranks : group_sizes(facts_.ranks_per_replica)) {
      if (matches(facts_.mean_of_copies * ranks, facts_.expected)) {
        return Diagnosis{Cause::PartialNotSummed,
                         text("It is a partial gradient that was never summed: ", ranks,
                              " ranks of a replica each have one term. Sum it over them, as the "
                              "style replicated_with_grad_allreduce does.")};
      }
    }
    return std::nullopt;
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
    const at::Tensor factors = factors_of(facts_.batches);
    if (!factors.defined() || factors.min().item<double>() <= 0 ||
        !fits((factors / factors.sum()).matmul(facts_.batches))) {
      return std::nullopt;
    }
    const auto most = (factors - facts_.weights).argmax().item<int>();
    return Diagnosis{Cause::UnequalCounts,
                     text("The batches were weighted by other sample counts: that of ", batch(most),
                          " by ", std::setprecision(3), factors[most].item<double>(),
                          " instead of ", facts_.weights[most].item<double>(),
                          ". If that is meant, have the loss return its count.")};
  }

 private:
  /// Whether the wrong gradient is within rounding of `guess`, and much closer to it than to the
  /// right one.
  [[nodiscard]] bool fits(const at::Tensor& guess) const { return matches(facts_.actual, guess); }

  [[nodiscard]] bool matches(const at::Tensor& values, const at::Tensor& guess) const {
    const double rest = norm_of(values - guess);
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
    return text(facts_.ranks_per_replica > 1 ? "replica " : "rank ", replica);
  }

  [[nodiscard]] std::string batch(int index) const {
    const int count = facts_.microbatches;
    return (count > 1 ? text("micro-batch ", index % count, " of ") : "") + who(index / count);
  }

  [[nodiscard]] std::string lacks(int replica) const {
    return text("The share of ", who(replica), " is missing.");
  }

  const Evidence& facts_;
  /// The number of replicas.
  const int count_;
  /// By replica and by micro-batch: the terms that add up to the right gradient.
  const at::Tensor terms_;
  /// Each replica's share of the right gradient, and its gradient alone.
  const at::Tensor weights_;
  const at::Tensor replicas_;
};

}  // namespace

Diagnosis diagnose(const Evidence& evidence) {
  const FaultMatcher matcher(evidence);
  // Faults with fewer free parameters come first, since the others match more easily by chance.
  for (const auto guess :
       {&FaultMatcher::one_share_alone, &FaultMatcher::summed, &FaultMatcher::summed_again,
        &FaultMatcher::counts_ignored, &FaultMatcher::share_missing, &FaultMatcher::use_missing,
        &FaultMatcher::partial_not_summed, &FaultMatcher::scaled,
        &FaultMatcher::weighted_otherwise}) {
    if (const Verdict verdict = (matcher.*guess)()) {
      return *verdict;
    }
  }
  return {Cause::Unknown,
          "The numbers show no usual cause. Check that both runs get the same batches, and that "
          "no layer mixes the samples of a batch that the step splits. If the step accumulates, "
          "pass `microbatches`."};
}

Diagnosis diagnose(const NormEvidence& evidence) {
  const auto fits = [&](double guess) {
    const double rest = std::abs(evidence.actual - guess);
    return rest <= evidence.tolerance * guess &&
           rest <= std::abs(evidence.actual - evidence.expected) / 4;
  };
  const std::string values = text("It is ", evidence.actual, " instead of ", evidence.expected);
  if (!std::isfinite(evidence.actual)) {
    return {Cause::NotFinite, "It is not finite, although the gradients are."};
  }
  if (std::ranges::any_of(norms_with_repeats(evidence), fits)) {
    return {Cause::CountedTwice,
            values +
                ", because it counts the replicas of a gradient more than once. Count a "
                "replicated or tied parameter on one rank only, as clip_grad_norm does."};
  }
  if (fits(evidence.own)) {
    return {Cause::NeverReduced,
            values +
                ", because it was never reduced: it covers only one rank's part of the "
                "gradients. Add up the squares of all parts, as clip_grad_norm does."};
  }
  return {Cause::Unknown, values +
                              ". The numbers show no usual cause. Check that it is the "
                              "2-norm of all gradients before clipping."};
}

}  // namespace isograd::verification

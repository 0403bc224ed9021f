#include "verify/report.h"

#include <ATen/ops/zeros.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <iomanip>
#include <optional>

#include "base/text.h"
#include "comm/agreement.h"
#include "verify/verify.h"

namespace isograd::verification {
namespace {

using Of = Difference::Of;

constexpr std::size_t kMostLines = 20;
constexpr std::array kKinds{Of::Gradient, Of::Weight, Of::Norm};

std::string message_of(const Difference& difference, const std::string& explanation) {
  const std::string size = std::isfinite(difference.error) && difference.error > 0
                               ? text(" by ", std::setprecision(3), 100 * difference.error,
                                      difference.of == Of::Weight ? "% of its update" : "%")
                               : "";
  static constexpr std::array kSubjects{"The gradient of ", "The updated ", "The clipping "};
  return text(kSubjects.at(static_cast<std::size_t>(difference.of)), difference.name, " differs",
              size, " on ", rank_list(difference.ranks), ". ", explanation);
}

}  // namespace

std::vector<Difference> merge(const Findings& findings, const ParameterSnapshot& snapshot,
                              Communicator& comm) {
  const GroupInfo& info = comm.info();
  const auto count = std::ssize(snapshot.parameters());
  const at::Tensor errors = at::zeros({std::ssize(kKinds), count}, at::kDouble);
  auto error = errors.accessor<double, 2>();
  // For each kind of difference and each parameter: the cause, if it differs on this rank.
  std::vector<std::optional<Difference::Cause>> own(errors.numel());
  for (const auto& [key, finding] : findings) {
    const auto row = static_cast<int>(key.first);
    const auto column = static_cast<std::int64_t>(key.second);
    error[row][column] = finding.error;
    own[(row * count) + column] = finding.diagnosis.cause;
  }

  std::vector<Difference> differences;
  comm.run(kPurpose, [&](const CallScope& scope) {
    scope.perform(Operation::all_reduce(errors, ReduceOp::Max));
    const auto causes = all_gather_values(scope, own);
    for (const Of of : kKinds) {
      const auto row = static_cast<int>(of);
      for (std::int64_t column = 0; column < count; ++column) {
        Difference difference{.name = of == Of::Norm ? "norm" : snapshot.name(column),
                              .of = of,
                              .error = error[row][column]};
        const std::int64_t index = (row * count) + column;
        for (int rank = 0; rank < info.size(); ++rank) {
          if (causes[rank][index]) {
            difference.ranks.push_back(rank);
          }
        }
        if (difference.ranks.empty()) {
          continue;
        }
        const int first_rank = difference.ranks.front();
        difference.cause = *causes[first_rank][index];
        const std::string explanation =
            first_rank == info.rank ? findings.at({of, column}).diagnosis.explanation : "";
        difference.message = message_of(difference, broadcast_text(scope, explanation, first_rank));
        differences.push_back(std::move(difference));
      }
    }
  });
  return differences;
}

std::string summary_of(const Verification& result, int replicas) {
  const std::vector<Difference>& differences = result.differences;
  const auto count = [&](Of of) { return std::ranges::count(differences, of, &Difference::of); };
  std::string summary = text("The step of ", replicas, replicas == 1 ? " replica" : " replicas",
                             result.ok() ? " equals" : " differs from", " that of one process",
                             result.without_dropout ? ", with dropout off" : "");
  if (result.ok()) {
    return summary + ".";
  }
  summary +=
      text(". Wrong gradients: ", count(Of::Gradient), ". Wrong weights: ", count(Of::Weight),
           count(Of::Norm) > 0 ? ". The clipping norm is wrong." : ".");
  std::size_t lines = 0;
  for (const Difference& difference : differences) {
    // Such a weight or norm would only repeat its gradient's line.
    if (difference.cause != Difference::Cause::Gradient && ++lines <= kMostLines) {
      summary += "\n  " + difference.message;
    }
  }
  return lines > kMostLines ? text(summary, "\n  And ", lines - kMostLines, " more.") : summary;
}

}  // namespace isograd::verification

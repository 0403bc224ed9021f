#include "gradients/step_summary.h"

#include <ATen/ops/zeros.h>

namespace isograd {
namespace {

constexpr std::size_t kTotals = static_cast<std::size_t>(StepTotal::Last) + 1;
constexpr std::size_t kRankFlags = static_cast<std::size_t>(RankFlag::Last) + 1;

constexpr unsigned shift_of(GradientFlag flag) {
  return 16 * static_cast<unsigned>(flag);
}
static_assert(shift_of(GradientFlag::Last) < 64, "A parameter's counters must fit in one word.");

}  // namespace

StepSummary::StepSummary(const GroupInfo& info, std::size_t parameters)
    : rank_(info.rank),
      size_(info.size()),
      words_per_flag_((info.members.size() + 63) / 64),
      tensor_(at::zeros(
          {static_cast<std::int64_t>(kTotals + (kRankFlags * words_per_flag_) + parameters)},
          at::kLong)),
      words_(static_cast<std::uint64_t*>(tensor_.data_ptr())) {}

std::uint64_t& StepSummary::word_of(RankFlag flag, int rank) const {
  return words_[kTotals + (static_cast<std::size_t>(flag) * words_per_flag_) + (rank / 64)];
}

std::uint64_t& StepSummary::word_of(std::size_t parameter) const {
  return words_[kTotals + (kRankFlags * words_per_flag_) + parameter];
}

void StepSummary::set(RankFlag flag, bool value) {
  word_of(flag, rank_) |= static_cast<std::uint64_t>(value) << (rank_ % 64);
}

void StepSummary::set(std::size_t parameter, GradientFlag flag, bool value) {
  word_of(parameter) |= static_cast<std::uint64_t>(value) << shift_of(flag);
}

void StepSummary::set(StepTotal total, std::int64_t value) {
  words_[static_cast<std::size_t>(total)] = value;
}

void StepSummary::all_reduce(const CallScope& scope) {
  scope.perform(Operation::all_reduce(tensor_, ReduceOp::Sum));
}

std::vector<int> StepSummary::ranks(RankFlag flag) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (((word_of(flag, rank) >> (rank % 64)) & 1U) != 0) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

bool StepSummary::any(std::size_t parameter, GradientFlag flag) const {
  return ((word_of(parameter) >> shift_of(flag)) & 0xffffU) != 0;
}

std::int64_t StepSummary::total(StepTotal total) const {
  return static_cast<std::int64_t>(words_[static_cast<std::size_t>(total)]);
}

}  // namespace isograd

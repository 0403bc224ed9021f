#include "gradients/step_summary.h"

#include <ATen/ops/zeros.h>

namespace isograd {
namespace {

constexpr std::size_t kTotals = 6;
constexpr std::size_t kClaims = 6;

unsigned shift_of(StepSummary::Mark mark) {
  return 16 * static_cast<unsigned>(mark);
}

}  // namespace

StepSummary::StepSummary(const GroupInfo& info, std::size_t parameters)
    : rank_(info.rank),
      size_(info.size()),
      words_per_claim_((info.members.size() + 63) / 64),
      tensor_(at::zeros(
          {static_cast<std::int64_t>(kTotals + (kClaims * words_per_claim_) + parameters)},
          at::kLong)),
      words_(static_cast<std::uint64_t*>(tensor_.data_ptr())) {}

std::uint64_t& StepSummary::claim_word(Claim claim, int rank) const {
  return words_[kTotals + (static_cast<std::size_t>(claim) * words_per_claim_) + (rank / 64)];
}

std::uint64_t& StepSummary::mark_word(std::size_t parameter) const {
  return words_[kTotals + (kClaims * words_per_claim_) + first_parameter_ + parameter];
}

StepSummary StepSummary::from(std::size_t parameter) const {
  StepSummary rest = *this;
  rest.first_parameter_ += parameter;
  return rest;
}

void StepSummary::claim(Claim claim) {
  claim_word(claim, rank_) |= std::uint64_t{1} << (rank_ % 64);
}

void StepSummary::mark(std::size_t parameter, Mark mark) {
  mark_word(parameter) |= std::uint64_t{1} << shift_of(mark);
}

void StepSummary::set(Total total, std::int64_t value) {
  words_[static_cast<std::size_t>(total)] = value;
}

void StepSummary::count(const CallScope& scope) const {
  scope.perform(Operation::all_reduce(tensor_, ReduceOp::Sum));
}

std::vector<int> StepSummary::ranks(Claim claim) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (((claim_word(claim, rank) >> (rank % 64)) & 1U) != 0) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

bool StepSummary::any(std::size_t parameter, Mark mark) const {
  return ((mark_word(parameter) >> shift_of(mark)) & 0xffffU) != 0;
}

std::int64_t StepSummary::total(Total total) const {
  return static_cast<std::int64_t>(words_[static_cast<std::size_t>(total)]);
}

}  // namespace isograd

#include "gradients/ballot.h"

#include <ATen/ops/zeros.h>

namespace isograd {
namespace {

constexpr std::size_t kTotals = 6;
constexpr std::size_t kClaims = 6;

unsigned shift_of(Ballot::Mark mark) {
  return 16 * static_cast<unsigned>(mark);
}

}  // namespace

Ballot::Ballot(const GroupInfo& info, std::size_t parameters)
    : rank_(info.rank),
      size_(info.size()),
      words_per_claim_((info.members.size() + 63) / 64),
      tensor_(at::zeros(
          {static_cast<std::int64_t>(kTotals + (kClaims * words_per_claim_) + parameters)},
          at::kLong)),
      words_(static_cast<std::uint64_t*>(tensor_.data_ptr())) {}

std::uint64_t& Ballot::claim_word(Claim claim, int rank) const {
  return words_[kTotals + (static_cast<std::size_t>(claim) * words_per_claim_) + (rank / 64)];
}

std::uint64_t& Ballot::mark_word(std::size_t parameter) const {
  return words_[kTotals + (kClaims * words_per_claim_) + first_parameter_ + parameter];
}

Ballot Ballot::from(std::size_t parameter) const {
  Ballot rest = *this;
  rest.first_parameter_ += parameter;
  return rest;
}

void Ballot::claim(Claim claim) {
  claim_word(claim, rank_) |= std::uint64_t{1} << (rank_ % 64);
}

void Ballot::mark(std::size_t parameter, Mark mark) {
  mark_word(parameter) |= std::uint64_t{1} << shift_of(mark);
}

void Ballot::set(Total total, std::int64_t value) {
  words_[static_cast<std::size_t>(total)] = value;
}

void Ballot::count(const CallScope& scope) const {
  scope.perform(Operation::all_reduce(tensor_, ReduceOp::Sum));
}

std::vector<int> Ballot::ranks(Claim claim) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (((claim_word(claim, rank) >> (rank % 64)) & 1U) != 0) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

bool Ballot::any(std::size_t parameter, Mark mark) const {
  return ((mark_word(parameter) >> shift_of(mark)) & 0xffffU) != 0;
}

std::int64_t Ballot::total(Total total) const {
  return static_cast<std::int64_t>(words_[static_cast<std::size_t>(total)]);
}

}  // namespace isograd

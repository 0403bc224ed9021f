#include "comm/non_finite.h"

#include <algorithm>
#include <optional>

namespace isograd {
namespace {

constexpr std::size_t kBlockBytes = std::size_t{8} << 10;

}  // namespace

void NonFiniteDetector::reduce(std::span<const std::byte* const> terms, std::byte* out,
                               std::size_t count, at::ScalarType dtype, Reduction reduction) {
  if (!watching_ || c10::isIntegralType(dtype, /*includeBool=*/true)) {
    reduce_terms(terms, out, count, dtype, reduction);
    return;
  }
  const std::size_t block = kBlockBytes / c10::elementSize(dtype);
  std::vector<const std::byte*> next(terms.begin(), terms.end());
  for (std::size_t done = 0; done < count; done += block) {
    const std::size_t length = std::min(block, count - done);
    reduce_terms(next, out, length, dtype, reduction);
    if (!are_finite(out, length, dtype)) {
      blame(next, out, length, dtype);
    }
    out += length * c10::elementSize(dtype);
    for (const std::byte*& term : next) {
      term += length * c10::elementSize(dtype);
    }
  }
}

void NonFiniteDetector::blame(std::span<const std::byte* const> terms, const std::byte* out,
                              std::size_t count, at::ScalarType dtype) {
  std::optional<int> overwritten;
  bool is_explained = false;
  const std::scoped_lock lock(mutex_);
  for (int rank = 0; rank < std::ssize(terms); ++rank) {
    if (terms[rank] == out) {
      overwritten = rank;
    } else if (!are_finite(terms[rank], count, dtype)) {
      ranks_.insert(rank);
      is_explained = true;
    }
  }
  if (overwritten && !is_explained) {
    ranks_.insert(*overwritten);
  }
}

std::vector<int> NonFiniteDetector::take() {
  const std::scoped_lock lock(mutex_);
  std::vector<int> ranks(ranks_.begin(), ranks_.end());
  ranks_.clear();
  return ranks;
}

}  // namespace isograd

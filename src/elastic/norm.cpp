// The squares are summed in fixed blocks. The blocks' sums are then added as integers, one for each
// binary exponent, and integer sums are the same in any order.

#include "elastic/norm.h"

#include <ATen/Dispatch.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>

#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "sharding/partitioner.h"

namespace isograd::elastic {
namespace {

constexpr int kExponents = 2048;
constexpr int kFractionBits = 52;
constexpr int kExponentBias = 1023;
/// With 30 bits of each term, an integer has room for 2^33 blocks.
constexpr int kDroppedBits = 23;
/// These exponents have no normal numbers, and count other things.
constexpr int kNaNs = 0;
constexpr int kInfinities = kExponents - 1;

void add_term(std::int64_t* sums, double square) {
  constexpr std::uint64_t kLeadingOne = std::uint64_t{1} << kFractionBits;
  if (std::isnormal(square)) {
    const auto bits = std::bit_cast<std::uint64_t>(square);
    sums[bits >> kFractionBits] +=
        static_cast<std::int64_t>((kLeadingOne | (bits % kLeadingOne)) >> kDroppedBits);
  } else if (!std::isfinite(square)) {
    ++sums[std::isnan(square) ? kNaNs : kInfinities];
  }
}

template <typename Real>
void add_blocks(std::int64_t* sums, const Real* values, std::int64_t count) {
  constexpr std::size_t kLanes = 8;
  const auto add_block = [&](const Real* block) {
    std::array<double, kLanes> lanes{};
    for (std::size_t start = 0; start < kVectorElements; start += kLanes) {
      for (std::size_t lane = 0; lane < kLanes; ++lane) {
        const double value = block[start + lane];
        lanes[lane] += value * value;
      }
    }
    add_term(sums, std::accumulate(lanes.begin(), lanes.end(), 0.0));
  };
  for (; count >= kVectorElements; count -= kVectorElements, values += kVectorElements) {
    add_block(values);
  }
  std::array<Real, kVectorElements> last{};
  std::copy_n(values, count, last.begin());
  add_block(last.data());
}

}  // namespace

double ordered_norm(const CallScope& scope, std::span<const at::Tensor> ranges) {
  const at::Tensor table = at::zeros({kExponents}, at::kLong);
  auto* sums = table.data_ptr<std::int64_t>();
  std::vector<at::Tensor> block_norms;
  for (const at::Tensor& range : ranges) {
    const at::Tensor reals = range.is_complex() ? at::view_as_real(range).flatten() : range;
    if (reals.is_cpu()) {
      AT_DISPATCH_FLOATING_TYPES(reals.scalar_type(), "ordered_norm", [&] {
        add_blocks(sums, reals.const_data_ptr<scalar_t>(), reals.numel());
      });
    } else {
      const std::int64_t padding = -reals.numel() & (kVectorElements - 1);
      const at::Tensor padded = padding > 0 ? at::constant_pad_nd(reals, {0, padding}) : reals;
      block_norms.push_back(at::linalg_vector_norm(padded.view({-1, kVectorElements}), 2, {1}));
    }
  }
  if (!block_norms.empty()) {
    const at::Tensor norms = at::cat(block_norms).cpu().to(at::kDouble);
    for (const double norm : std::span(norms.const_data_ptr<double>(), norms.numel())) {
      add_term(sums, norm * norm);
    }
  }
  scope.perform(Operation::all_reduce(table, ReduceOp::Sum));
  if (sums[kNaNs] > 0 || sums[kInfinities] > 0) {
    return sums[kNaNs] > 0 ? std::nan("") : std::numeric_limits<double>::infinity();
  }
  double total = 0;
  for (int exponent = 1; exponent < kInfinities; ++exponent) {
    total += std::ldexp(static_cast<double>(sums[exponent]),
                        exponent - kExponentBias - kFractionBits + kDroppedBits);
  }
  return std::sqrt(total);
}

}  // namespace isograd::elastic

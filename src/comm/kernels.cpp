#include "comm/kernels.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>

// The loops are plain C++. The compiler vectorises them once for each instruction set listed, and
// the loader picks among the copies.
#if defined(__x86_64__) && !defined(__clang__)
#define ISOGRAD_FOR_EACH_CPU __attribute__((flatten, target_clones("avx512f", "avx2", "default")))
#elif defined(__x86_64__)
#define ISOGRAD_FOR_EACH_CPU __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define ISOGRAD_FOR_EACH_CPU
#endif
#ifdef __clang__
#define ISOGRAD_INDEPENDENT_ITERATIONS
#else
#define ISOGRAD_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif
#define ISOGRAD_INLINE [[gnu::always_inline]] inline

namespace isograd {
namespace {

struct FoldArguments {
  std::span<const std::byte* const> terms;
  std::byte* out;
  std::size_t count;
  Reduction reduction;
};

/// Reads elements of type `Stored`, combines them as `Wide`, and passes each through `finish`.
template <typename Stored, typename Wide, typename Combine, typename Finish>
ISOGRAD_INLINE void fold(const FoldArguments& arguments, Combine combine, Finish finish) {
  constexpr std::size_t kBlock = 4096 / sizeof(Wide);
  constexpr std::size_t kLine = 64 / sizeof(Stored);
  constexpr std::size_t kAhead = 1024 / sizeof(Stored);
  const auto term = [&](std::size_t index, std::size_t start) {
    return reinterpret_cast<const Stored*>(arguments.terms[index]) + start;
  };
  const std::size_t last = arguments.terms.size() - 1;
  auto* out = reinterpret_cast<Stored*>(arguments.out);

  if (last == 1) {
    const Stored* first = term(0, 0);
    const Stored* second = term(1, 0);
    const std::size_t count = arguments.count;
    const auto fold_one = [&](std::size_t i) {
      out[i] = Stored(finish(combine(Wide(first[i]), Wide(second[i]))));
    };
    std::size_t start = 0;
    for (; start + kLine <= count; start += kLine) {
      // The processor's own prefetching stops at each page, and a term often has to come from
      // another core.
      __builtin_prefetch(first + start + kAhead);
      __builtin_prefetch(second + start + kAhead);
      ISOGRAD_INDEPENDENT_ITERATIONS
      for (std::size_t i = 0; i < kLine; ++i) {
        fold_one(start + i);
      }
    }
    for (; start < count; ++start) {
      fold_one(start);
    }
    return;
  }
  std::array<Wide, kBlock> partial;
  for (std::size_t start = 0; start < arguments.count; start += kBlock) {
    const std::size_t length = std::min(kBlock, arguments.count - start);
    const Stored* first = term(0, start);
    for (std::size_t i = 0; i < length; ++i) {
      partial[i] = Wide(first[i]);
    }
    for (std::size_t index = 1; index <= last; ++index) {
      const Stored* next = term(index, start);
      for (std::size_t i = 0; i < length; ++i) {
        partial[i] = combine(partial[i], Wide(next[i]));
      }
    }
    for (std::size_t i = 0; i < length; ++i) {
      out[start + i] = Stored(finish(partial[i]));
    }
  }
}

constexpr auto kUnchanged = [](auto value) { return value; };

/// A NaN wins, as in `at::minimum`.
template <typename Stored, typename Wide>
ISOGRAD_INLINE void fold_extreme(const FoldArguments& arguments) {
  // NOLINTBEGIN(misc-redundant-expression)
  if (arguments.reduction.op == ReduceOp::Min) {
    fold<Stored, Wide>(
        arguments, [](Wide a, Wide b) { return a < b || a != a ? a : b; }, kUnchanged);
  } else {
    fold<Stored, Wide>(
        arguments, [](Wide a, Wide b) { return a > b || a != a ? a : b; }, kUnchanged);
  }
  // NOLINTEND(misc-redundant-expression)
}

template <typename Stored, typename Wide>
ISOGRAD_INLINE void fold_floats(const FoldArguments& arguments) {
  const ReduceOp op = arguments.reduction.op;
  const Wide divisor = op == ReduceOp::Average ? static_cast<Wide>(arguments.reduction.divisor) : 1;
  int exponent = 0;
  if (op == ReduceOp::Product) {
    fold<Stored, Wide>(arguments, std::multiplies<Wide>(), kUnchanged);
  } else if (op == ReduceOp::Min || op == ReduceOp::Max) {
    fold_extreme<Stored, Wide>(arguments);
  } else if (std::frexp(divisor, &exponent) == Wide(0.5)) {
    // The reciprocal of a power of two is exact, and multiplying is faster.
    fold<Stored, Wide>(arguments, std::plus<Wide>(),
                       [factor = 1 / divisor](Wide x) { return x * factor; });
  } else {
    fold<Stored, Wide>(arguments, std::plus<Wide>(), [divisor](Wide x) { return x / divisor; });
  }
}

/// Signed integers are combined as unsigned ones, for which overflow is defined. Only min and max
/// need the sign.
template <typename Signed>
ISOGRAD_INLINE void fold_integers(const FoldArguments& arguments, at::ScalarType signed_dtype,
                                  at::ScalarType dtype) {
  using Bits = std::make_unsigned_t<Signed>;
  using Wide = std::common_type_t<Bits, unsigned>;
  switch (arguments.reduction.op) {
    case ReduceOp::Product:
      return fold<Bits, Wide>(arguments, std::multiplies<Wide>(), kUnchanged);
    case ReduceOp::BitAnd:
      return fold<Bits, Bits>(arguments, std::bit_and<Bits>(), kUnchanged);
    case ReduceOp::BitOr:
      return fold<Bits, Bits>(arguments, std::bit_or<Bits>(), kUnchanged);
    case ReduceOp::BitXor:
      return fold<Bits, Bits>(arguments, std::bit_xor<Bits>(), kUnchanged);
    case ReduceOp::Min:
    case ReduceOp::Max:
      return dtype == signed_dtype ? fold_extreme<Signed, Signed>(arguments)
                                   : fold_extreme<Bits, Bits>(arguments);
    default:
      return fold<Bits, Bits>(arguments, std::plus<Bits>(), kUnchanged);
  }
}

ISOGRAD_FOR_EACH_CPU void fold_common(const FoldArguments& arguments, at::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return fold_floats<float, float>(arguments);
    case at::kDouble:
      return fold_floats<double, double>(arguments);
    case at::kHalf:
      return fold_floats<c10::Half, float>(arguments);
    default:
      return fold_floats<c10::BFloat16, float>(arguments);
  }
}

template <typename Stored, typename Wide>
void multiply_complex(const FoldArguments& arguments) {
  fold<c10::complex<Stored>, c10::complex<Wide>>(arguments, std::multiplies<>(), kUnchanged);
}

void fold_complex(FoldArguments arguments, at::ScalarType dtype) {
  if (arguments.reduction.op != ReduceOp::Product) {
    arguments.count *= 2;
    fold_common(arguments, c10::toRealValueType(dtype));
  } else if (dtype == at::kComplexHalf) {
    multiply_complex<c10::Half, float>(arguments);
  } else if (dtype == at::kComplexFloat) {
    multiply_complex<float, float>(arguments);
  } else {
    multiply_complex<double, double>(arguments);
  }
}

/// A float is not finite if all bits of its exponent are set.
template <typename Bits>
ISOGRAD_INLINE bool lack_exponent(const std::byte* values, std::size_t count, Bits exponent) {
  Bits largest = 0;
  for (std::size_t i = 0; i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, values + (i * sizeof bits), sizeof bits);
    largest = std::max<Bits>(largest, bits & exponent);
  }
  return largest != exponent;
}

ISOGRAD_FOR_EACH_CPU bool are_finite_reals(const std::byte* values, std::size_t count,
                                           at::ScalarType dtype) {
  switch (dtype) {
    case at::kFloat:
      return lack_exponent<std::uint32_t>(values, count, 0xffU << 23);
    case at::kDouble:
      return lack_exponent<std::uint64_t>(values, count, std::uint64_t{0x7ff} << 52);
    case at::kHalf:
      return lack_exponent<std::uint16_t>(values, count, 0x1fU << 10);
    case at::kBFloat16:
      return lack_exponent<std::uint16_t>(values, count, 0xffU << 7);
    default:
      return true;
  }
}

bool is_arithmetic(ReduceOp op) {
  return op == ReduceOp::Sum || op == ReduceOp::Average || op == ReduceOp::Product;
}

}  // namespace

bool can_reduce(at::ScalarType dtype, ReduceOp op) {
  switch (dtype) {
    case at::kComplexHalf:
    case at::kComplexFloat:
    case at::kComplexDouble:
      return is_arithmetic(op);
    case at::kFloat:
    case at::kDouble:
    case at::kHalf:
    case at::kBFloat16:
    case at::kFloat8_e4m3fn:
    case at::kFloat8_e5m2:
      return is_arithmetic(op) || op == ReduceOp::Min || op == ReduceOp::Max;
    default:
      return c10::isIntegralType(dtype, /*includeBool=*/true) && op != ReduceOp::Average;
  }
}

bool are_finite(const std::byte* values, std::size_t count, at::ScalarType dtype) {
  return are_finite_reals(values, c10::isComplexType(dtype) ? 2 * count : count,
                          c10::toRealValueType(dtype));
}

void reduce_terms(std::span<const std::byte* const> terms, std::byte* out, std::size_t count,
                  at::ScalarType dtype, Reduction reduction) {
  if (dtype == at::kBool && reduction.op == ReduceOp::Sum) {
    reduction.op = ReduceOp::BitOr;
  }
  const FoldArguments arguments{terms, out, count, reduction};
  if (c10::isComplexType(dtype)) {
    fold_complex(arguments, dtype);
  } else if (dtype == at::kFloat8_e4m3fn) {
    fold_floats<c10::Float8_e4m3fn, float>(arguments);
  } else if (dtype == at::kFloat8_e5m2) {
    fold_floats<c10::Float8_e5m2, float>(arguments);
  } else if (c10::isFloatingType(dtype)) {
    fold_common(arguments, dtype);
  } else if (c10::elementSize(dtype) == 1) {
    fold_integers<std::int8_t>(arguments, at::kChar, dtype);
  } else if (c10::elementSize(dtype) == 2) {
    fold_integers<std::int16_t>(arguments, at::kShort, dtype);
  } else if (c10::elementSize(dtype) == 4) {
    fold_integers<std::int32_t>(arguments, at::kInt, dtype);
  } else {
    fold_integers<std::int64_t>(arguments, at::kLong, dtype);
  }
}

}  // namespace isograd

#pragma once

#include <cstddef>
#include <cstdint>

namespace isograd {

/// The 64-bit XXH3 hash. It is the same on every CPU, and uses AVX2 on one that has it.
std::uint64_t hash_of_bytes(const void* data, std::size_t bytes);

/// The same, compiled for AVX2 on x86-64. Only for `hash_of_bytes`.
std::uint64_t hash_with_avx2(const void* data, std::size_t bytes);

}  // namespace isograd

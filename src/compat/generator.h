#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <cstdint>

namespace isograd {

/// A CPU generator that is independent of the default one. Only the low 32 bits of `seed` affect
/// the numbers that it draws.
inline at::Generator make_cpu_generator(std::uint64_t seed) {
  return at::detail::createCPUGenerator(seed);
}

}  // namespace isograd

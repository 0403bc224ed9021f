#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace isograd {

/// Copies with non-temporal stores, which neither load the target's old bytes nor evict anything
/// from the cache. It ends with a fence, so a later store can publish the result to another thread.
inline void copy_non_temporal(void* to, const void* from, std::size_t bytes) {
  auto* out = static_cast<std::byte*>(to);
  const auto* in = static_cast<const std::byte*>(from);
#ifdef __SSE2__
  constexpr std::size_t kWidth = sizeof(__m128i);
  const std::size_t head = (kWidth - (reinterpret_cast<std::uintptr_t>(out) % kWidth)) % kWidth;
  if (bytes >= head + kWidth) {
    std::memcpy(out, in, head);
    for (out += head, in += head, bytes -= head; bytes >= kWidth;
         out += kWidth, in += kWidth, bytes -= kWidth) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(out),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(in)));
    }
    _mm_sfence();
  }
#endif
  std::memcpy(out, in, bytes);
}

}  // namespace isograd

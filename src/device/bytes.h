#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace isograd {

/// Copies with non-temporal stores, which neither load the target's old bytes nor evict anything
/// from the cache. Another thread may miss them until `fence_non_temporal`.
inline void stream_bytes(void* to, const void* from, std::size_t bytes) {
  auto* out = static_cast<std::byte*>(to);
  const auto* in = static_cast<const std::byte*>(from);
#ifdef __SSE2__
  constexpr std::size_t kLine = 64;
  constexpr std::size_t kAhead = 1024;
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(out) % kLine;
  if (bytes >= head + kLine) {
    std::memcpy(out, in, head);
    for (out += head, in += head, bytes -= head; bytes >= kLine;
         out += kLine, in += kLine, bytes -= kLine) {
      // The processor's own prefetching stops at each page.
      __builtin_prefetch(in + kAhead);
      for (std::size_t part = 0; part < kLine; part += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(out + part),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + part)));
      }
    }
  }
#endif
  std::memcpy(out, in, bytes);
}

inline void fence_non_temporal() {
#ifdef __SSE2__
  _mm_sfence();
#endif
}

/// `stream_bytes` with its fence, so a later store can publish the result to another thread.
inline void copy_non_temporal(void* to, const void* from, std::size_t bytes) {
  stream_bytes(to, from, bytes);
  fence_non_temporal();
}

}  // namespace isograd

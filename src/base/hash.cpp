#include "base/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace isograd {

std::uint64_t hash_of_bytes(const void* data, std::size_t bytes) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    return hash_with_avx2(data, bytes);
  }
#endif
  return XXH3_64bits(data, bytes);
}

}  // namespace isograd

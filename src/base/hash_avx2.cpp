#include "base/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace isograd {

std::uint64_t hash_with_avx2(const void* data, std::size_t bytes) {
  return XXH3_64bits(data, bytes);
}

}  // namespace isograd

#include "checkpoint/integrity.h"

#include "base/progress_line.h"
#include "checkpoint/elements.h"
#include "checkpoint/folder.h"
#include "checkpoint/rank_state.h"

namespace isograd::checkpoint {

void verify_parts(const Path& folder, const Manifest& manifest, int first, int stride) {
  std::int64_t bytes = 0;
  for (int rank = first; rank < std::ssize(manifest.parts); rank += stride) {
    for (const auto& [key, stored] : manifest.tensors) {
      bytes += stored.slices > 0 ? 0 : stored.spec.range(rank).size * stored.item_bytes();
    }
  }
  ProgressLine progress(first == 0 ? "checking" : "", bytes);
  const ElementSink count = [&](std::int64_t, const at::Tensor& elements) {
    progress.advance(std::ssize(bytes_of(elements)));
  };
  for (int rank = first; rank < std::ssize(manifest.parts); rank += stride) {
    const PartReader part(part_file(folder, manifest.id, rank), rank, manifest.parts[rank]);
    for (const auto& [key, stored] : manifest.tensors) {
      if (const ShardSpec::Range own = stored.spec.range(rank);
          own.size > 0 && stored.slices == 0) {
        part.read(key, stored, own, count);
      }
    }
    read_rank_state(part, rank, manifest.parts[rank]);
  }
}

}  // namespace isograd::checkpoint

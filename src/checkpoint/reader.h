#pragma once

#include <ATen/core/ivalue.h>

#include <map>
#include <string>
#include <vector>

#include "checkpoint/files.h"
#include "checkpoint/lock.h"
#include "checkpoint/manifest.h"
#include "checkpoint/part.h"
#include "checkpoint/safetensors_reader.h"
#include "checkpoint/slices.h"

namespace isograd::checkpoint {

/// The manifest as it is in its file. Throws a `UsageError` if there is none.
std::string read_manifest(const Path& folder);
/// Throws an `Error` if a part is missing or has the wrong size.
void check_part_sizes(const Path& folder, const Manifest& manifest);

/// An open checkpoint, which no save can replace while this lives. The constructor checks that
/// every part exists and has the right size.
struct LockedCheckpoint {
  LockedCheckpoint(const Path& folder, const Deadline& deadline);

  FolderLock lock;
  /// The manifest as it is in its file.
  std::string source;
  Manifest manifest;
};

/// Collects requests for ranges of stored tensors, and then serves them with one part open at a
/// time.
class Reader {
 public:
  /// `manifest` must outlive this.
  Reader(Path folder, const Manifest& manifest);
  /// Reads from `files`, which must outlive this too, instead of from a checkpoint's parts.
  Reader(const SafetensorsReader& files, const Manifest& manifest);

  [[nodiscard]] const Manifest& manifest() const { return manifest_; }

  /// With no `sink`, the range is only verified, if it has checksums.
  void request(const std::string& key, ShardSpec::Range range, ElementSink sink);
  /// The same for a range of `slice` of the tensor, if there is one, in the slice's own numbering.
  void request(const std::string& key, const std::optional<SliceRuns>& slice,
               ShardSpec::Range range, ElementSink sink);
  /// Has `target` filled with as many elements as it has, from `begin` on.
  void request(const std::string& key, std::int64_t begin, const at::Tensor& target,
               const std::optional<SliceRuns>& slice = std::nullopt);
  /// A tensor on the CPU that `run` will fill.
  at::Tensor tensor(const std::string& key);
  /// Decodes a value of the manifest, whose tensors `run` will fill.
  c10::IValue value(const Json& encoded);

  /// Serves the requests made since the last call. `action` is for the `ProgressLine`.
  void run(const std::string& action = "");

 private:
  struct RangeRead {
    Catalog::const_iterator tensor;
    ShardSpec::Range range;
    ElementSink sink;
  };

  /// The keys of the stored slices of a tensor, with their places. Empty if it is stored whole.
  [[nodiscard]] std::vector<std::pair<std::string, SliceRuns>> slices_of(
      const std::string& key) const;

  const Path folder_;
  const SafetensorsReader* const files_ = nullptr;
  const Manifest& manifest_;
  std::vector<RangeRead> requests_;
  /// The results of `tensor`, by key. A manifest that refers to one tensor many times must not take
  /// more memory than its parts.
  std::map<std::string, at::Tensor> tensors_;
};

}  // namespace isograd::checkpoint

#include "checkpoint/reader.h"

#include <ATen/ops/empty.h>
#include <isograd/error.h>

#include <optional>

#include "base/text.h"
#include "checkpoint/elements.h"
#include "checkpoint/folder.h"
#include "checkpoint/values.h"

namespace isograd::checkpoint {
namespace {

bool overlap(ShardSpec::Range one, ShardSpec::Range other) {
  return one.begin < other.begin + other.size && other.begin < one.begin + one.size;
}

}  // namespace

std::string read_manifest(const Path& folder) {
  if (!is_taken(manifest_file(folder))) {
    throw UsageError(
        text("There is no checkpoint at ", folder, ": it ",
             is_taken(folder) ? "is not a folder with a manifest.json" : "does not exist",
             ". Give the path that was given to save."));
  }
  return read_json_file(manifest_file(folder));
}

void check_part_sizes(const Path& folder, const Manifest& manifest) {
  for (int rank = 0; rank < std::ssize(manifest.parts); ++rank) {
    open_part(part_file(folder, manifest.id, rank), manifest.parts[rank]);
  }
}

LockedCheckpoint::LockedCheckpoint(const Path& folder, const Deadline& deadline)
    : lock(FolderLock::to_read(folder, deadline)),
      source(read_manifest(folder)),
      manifest(Manifest::parse(source, manifest_file(folder))) {
  check_part_sizes(folder, manifest);
}

Reader::Reader(Path folder, const Manifest& manifest)
    : folder_(std::move(folder)), manifest_(manifest) {}

Reader::Reader(const SafetensorsReader& files, const Manifest& manifest)
    : files_(&files), manifest_(manifest) {}

std::vector<std::pair<std::string, SliceRuns>> Reader::slices_of(const std::string& key) const {
  const StoredTensor& whole = manifest_.tensors.at(key);
  std::vector<std::pair<std::string, SliceRuns>> slices;
  std::int64_t first = 0;
  for (int index = 0; index < whole.slices; ++index) {
    const std::int64_t size = manifest_.tensors.at(slice_key(key, index)).shape[whole.sliced_dim];
    slices.emplace_back(slice_key(key, index),
                        SliceRuns::of(whole.shape, whole.sliced_dim, first, size));
    first += size;
  }
  return slices;
}

void Reader::request(const std::string& key, ShardSpec::Range range, ElementSink sink) {
  const auto add = [&](const std::string& stored, ShardSpec::Range part, ElementSink receiver) {
    if (part.size > 0) {
      requests_.push_back({manifest_.tensors.find(stored), part, std::move(receiver)});
    }
  };
  const auto slices = slices_of(key);
  for (const auto& [stored, runs] : slices) {
    add(stored, runs.within(range), runs.spread_to(sink));
  }
  if (slices.empty()) {
    add(key, range, std::move(sink));
  }
}

void Reader::request(const std::string& key, const std::optional<SliceRuns>& slice,
                     ShardSpec::Range range, ElementSink sink) {
  if (!slice || range.size == 0) {
    request(key, range, std::move(sink));
    return;
  }
  const auto slices = slices_of(key);
  if (const auto same = std::ranges::find(slices, *slice, &decltype(slices)::value_type::second);
      same != slices.end()) {
    request(same->first, range, std::move(sink));
  } else {
    request(key, slice->around(range), slice->pick_for(std::move(sink)));
  }
}

void Reader::request(const std::string& key, std::int64_t begin, const at::Tensor& target,
                     const std::optional<SliceRuns>& slice) {
  request(key, slice, {begin, target.numel()}, [=](std::int64_t index, const at::Tensor& elements) {
    copy_in(target, index - begin, elements);
  });
}

at::Tensor Reader::tensor(const std::string& key) {
  at::Tensor& tensor = tensors_[key];
  if (!tensor.defined()) {
    const StoredTensor& stored = manifest_.tensors.at(key);
    tensor = at::empty(stored.shape, stored.dtype->type);
    request(key, 0, tensor);
  }
  return tensor;
}

c10::IValue Reader::value(const Json& encoded) {
  return decode(encoded, [&](const std::string& key) { return tensor(key); });
}

void Reader::run(const std::string& action) {
  std::vector<RangeRead> requests = std::exchange(requests_, {});
  if (files_ != nullptr) {
    // These have no checksums to verify.
    std::erase_if(requests, [](const RangeRead& request) { return !request.sink; });
  }
  std::int64_t bytes = 0;
  for (const RangeRead& request : requests) {
    bytes += request.range.size * request.tensor->second.item_bytes();
  }
  ProgressLine progress(action, bytes);
  for (RangeRead& request : requests) {
    request.sink = [&progress, sink = std::move(request.sink)](std::int64_t index,
                                                               const at::Tensor& elements) {
      if (sink) {
        sink(index, elements);
      }
      progress.advance(static_cast<std::int64_t>(elements.nbytes()));
    };
  }
  if (files_ != nullptr) {
    for (const RangeRead& request : requests) {
      files_->read(request.tensor->first, request.range, request.sink);
    }
    return;
  }
  for (int rank = 0; rank < std::ssize(manifest_.parts); ++rank) {
    std::optional<PartReader> part;
    for (const RangeRead& request : requests) {
      const auto& [key, stored] = *request.tensor;
      if (!overlap(stored.spec.range(rank), request.range)) {
        continue;
      }
      if (!part) {
        part.emplace(part_file(folder_, manifest_.id, rank), rank, manifest_.parts[rank]);
      }
      part->read(key, stored, request.range, request.sink);
    }
  }
}

}  // namespace isograd::checkpoint

#pragma once

// Under tensor parallelism a tensor is stored as its slices along one dimension, each a stored
// tensor of its own. The catalog has the whole tensor too, and `Reader` puts it together.

#include <c10/util/ArrayRef.h>

#include <cstdint>
#include <string>

#include "checkpoint/catalog.h"
#include "checkpoint/json.h"
#include "checkpoint/part.h"

namespace isograd::checkpoint {

std::string slice_key(const std::string& key, int index);

/// The manifest's member that says which tensors are in slices. It is an empty object if none is.
Json print_sliced(const Catalog& catalog);
/// Adds the whole tensors that `sliced` describes. Throws `Malformed` unless their slices fit.
void add_sliced(Catalog& catalog, const Json& sliced);
/// A tensor's entry in that member.
Json describe_slices(std::int64_t dim, int count);

/// Where a slice's elements lie in the whole tensor, both in row-major order: in runs of `width`
/// elements, which start at `offset` and then every `stride` elements.
struct SliceRuns {
  std::int64_t offset = 0;
  std::int64_t width = 0;
  std::int64_t stride = 0;

  /// For the `size` entries from `first` on, along `dim` of a tensor of `shape`.
  static SliceRuns of(c10::IntArrayRef shape, std::int64_t dim, std::int64_t first,
                      std::int64_t size);

  /// The slice's elements that lie in `range` of the whole tensor.
  [[nodiscard]] ShardSpec::Range within(ShardSpec::Range range) const;
  /// The shortest range of the whole tensor that holds `range` of the slice, which is not empty.
  [[nodiscard]] ShardSpec::Range around(ShardSpec::Range range) const;

  /// These turn a sink for the whole tensor into one for the slice, and the reverse. Null stays so.
  [[nodiscard]] ElementSink spread_to(ElementSink whole) const;
  [[nodiscard]] ElementSink pick_for(ElementSink slice) const;

  bool operator==(const SliceRuns&) const = default;

 private:
  [[nodiscard]] std::int64_t whole_index(std::int64_t index) const {
    return (index / width * stride) + offset + (index % width);
  }
  /// Calls `visit` with the first element and the length of each run in `range` of the slice.
  template <typename Visit>
  void for_each_run(ShardSpec::Range range, Visit visit) const;
};

}  // namespace isograd::checkpoint

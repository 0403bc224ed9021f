#include "checkpoint/slices.h"

#include <c10/util/accumulate.h>

#include <algorithm>

#include "base/text.h"

namespace isograd::checkpoint {

std::string slice_key(const std::string& key, int index) {
  return text(key, "#", index);
}

Json describe_slices(std::int64_t dim, int count) {
  return {{"dim", dim}, {"slices", count}};
}

Json print_sliced(const Catalog& catalog) {
  Json json = Json::object();
  for (const auto& [key, stored] : catalog) {
    if (stored.slices > 0) {
      json[key] = describe_slices(stored.sliced_dim, stored.slices);
    }
  }
  return json;
}

void add_sliced(Catalog& catalog, const Json& sliced) {
  Catalog wholes;
  for (const auto& [key, entry] : object_in(sliced, "the list of sliced tensors")) {
    const auto count = static_cast<int>(
        integer_in(entry.at("slices"), "the number of slices of " + key, 1, std::ssize(catalog)));
    const auto slice = [&, &whole = key](int index) -> const StoredTensor& {
      const auto found = catalog.find(slice_key(whole, index));
      if (found == catalog.end() || catalog.contains(whole)) {
        throw Malformed(text(whole, " lacks a slice, or is stored whole too"));
      }
      return found->second;
    };
    std::vector<std::int64_t> shape = slice(0).shape;
    const std::int64_t dim =
        integer_in(entry.at("dim"), "the sliced dimension of " + key, 0, std::ssize(shape) - 1);
    for (int index = 1; index < count; ++index) {
      std::vector<std::int64_t> joined = slice(index).shape;
      if (joined.size() == shape.size() && shape[dim] <= kMostBytes) {
        joined[dim] = shape[dim] += joined[dim];
      }
      if (joined != shape || slice(index).dtype != slice(0).dtype) {
        throw Malformed(text("the slices of ", key, " do not fit together"));
      }
    }
    StoredTensor& whole = wholes[key] = tensor_with_shape(key, *slice(0).dtype, shape);
    whole.spec = whole_on(0, whole.spec.count);
    whole.slices = count;
    whole.sliced_dim = dim;
  }
  catalog.merge(wholes);
}

SliceRuns SliceRuns::of(c10::IntArrayRef shape, std::int64_t dim, std::int64_t first,
                        std::int64_t size) {
  const std::int64_t inner = c10::multiply_integers(shape.slice(dim + 1));
  return {first * inner, size * inner, shape[dim] * inner};
}

ShardSpec::Range SliceRuns::within(ShardSpec::Range range) const {
  if (width == 0) {
    return {};
  }
  const auto count_before = [&](std::int64_t index) {
    return (index / stride * width) + std::clamp<std::int64_t>((index % stride) - offset, 0, width);
  };
  const std::int64_t begin = count_before(range.begin);
  return {begin, count_before(range.begin + range.size) - begin};
}

ShardSpec::Range SliceRuns::around(ShardSpec::Range range) const {
  const std::int64_t begin = whole_index(range.begin);
  return {begin, whole_index(range.begin + range.size - 1) + 1 - begin};
}

template <typename Visit>
void SliceRuns::for_each_run(ShardSpec::Range range, Visit visit) const {
  for (std::int64_t index = range.begin, end = range.begin + range.size; index < end;) {
    const std::int64_t length = std::min(end - index, width - (index % width));
    visit(index, length);
    index += length;
  }
}

ElementSink SliceRuns::spread_to(ElementSink whole) const {
  if (!whole) {
    return nullptr;
  }
  return [runs = *this, whole = std::move(whole)](std::int64_t first, const at::Tensor& elements) {
    runs.for_each_run({first, elements.numel()}, [&](std::int64_t index, std::int64_t length) {
      whole(runs.whole_index(index), elements.narrow(0, index - first, length));
    });
  };
}

ElementSink SliceRuns::pick_for(ElementSink slice) const {
  if (!slice) {
    return nullptr;
  }
  return [runs = *this, slice = std::move(slice)](std::int64_t first, const at::Tensor& elements) {
    runs.for_each_run(runs.within({first, elements.numel()}),
                      [&](std::int64_t index, std::int64_t length) {
                        slice(index, elements.narrow(0, runs.whole_index(index) - first, length));
                      });
  };
}

}  // namespace isograd::checkpoint

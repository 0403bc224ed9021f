#include "elastic/buffers.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/functional.h>
#include <isograd/error.h>

#include "device/batches.h"
#include "device/tensors.h"

namespace isograd::elastic {

Buffers::Buffers(const Model& model) : model_(model), names_(survey()) {}

std::vector<std::string> Buffers::survey() {
  const std::vector<at::Tensor> tensors = model_.tensors().buffers;
  const std::vector<std::string> all = model_.names().buffers;
  const std::set<std::string> caches = model_.non_persistent_buffers();
  std::vector<std::string> names;
  places_.clear();
  for (std::size_t place = 0; place < all.size(); ++place) {
    // Nothing can write to a sparse or an expanded tensor element by element.
    if (!caches.contains(all[place]) && tensors[place].layout() == at::kStrided &&
        at::has_internal_overlap(tensors[place]) != at::MemOverlap::Yes) {
      places_.push_back(place);
      names.push_back(all[place]);
    }
  }
  count_ = all.size();
  return names;
}

std::vector<at::Tensor> Buffers::current() {
  const std::vector<at::Tensor> all = model_.tensors().buffers;
  if (all.size() != count_ && survey() != names_) {
    count_ = SIZE_MAX;
    throw UsageError(
        "The model has gained or lost a buffer since the ElasticTrainer was made, and a process "
        "that "
        "joins would not. Register it from the start, or as not persistent.");
  }
  return c10::fmap(places_, [&](std::size_t place) { return all[place]; });
}

std::vector<at::Tensor> Buffers::copy() {
  return c10::fmap(current(), contiguous_copy);
}

void Buffers::assign(const std::vector<at::Tensor>& values) {
  if (values.empty()) {
    return;
  }
  CopyBatch copies;
  for (auto value = values.begin(); const at::Tensor& buffer : current()) {
    if (buffer.sizes() == value->sizes() && buffer.dtype() == value->dtype()) {
      copies.add(buffer, *value);
    } else {
      buffer.set_data(contiguous_copy(*value));
    }
    ++value;
  }
  copies.finish();
}

}  // namespace isograd::elastic

#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randperm.h>
#include <ATen/ops/tensor.h>
#include <c10/util/hash.h>
#include <isograd/error.h>
#include <isograd/sampler.h>
#include <torch/serialize/archive.h>

#include <algorithm>

#include "compat/generator.h"
#include "data_parallel/share.h"

namespace isograd {

std::vector<std::size_t> share_of(std::size_t dataset_size, int rank, int ranks,
                                  const DistributedSamplerOptions& options, std::uint64_t epoch) {
  const auto size = static_cast<std::int64_t>(dataset_size);
  // The generator reads only 32 bits of its seed, so all bits are mixed into those.
  const at::Generator generator =
      make_cpu_generator(c10::twang_mix64(c10::twang_mix64(options.seed) + epoch));
  const at::Tensor order =
      options.shuffle ? at::randperm(size, generator, at::kLong) : at::arange(size, at::kLong);
  const auto index = order.accessor<std::int64_t, 1>();
  std::vector<std::size_t> share;
  for (std::int64_t position = rank; position < size; position += ranks) {
    share.push_back(index[position]);
  }
  return share;
}

DistributedSampler::DistributedSampler(std::size_t dataset_size, const Group& group,
                                       const DistributedSamplerOptions& options)
    : dataset_size_(dataset_size), rank_(group.rank()), ranks_(group.size()), options_(options) {
  set_epoch(0);
}

void DistributedSampler::set_epoch(std::uint64_t epoch) {
  share_ = share_of(dataset_size_, rank_, ranks_, options_, epoch);
  epoch_ = epoch;
  begun_ = false;
  position_ = 0;
}

void DistributedSampler::reset(std::optional<std::size_t> new_size) {
  if (begun_ || new_size.value_or(dataset_size_) != dataset_size_) {
    dataset_size_ = new_size.value_or(dataset_size_);
    set_epoch(begun_ ? epoch_ + 1 : epoch_);
  }
}

std::optional<std::vector<std::size_t>> DistributedSampler::next(std::size_t batch_size) {
  if (batch_size == 0) {
    throw UsageError("DistributedSampler got a batch size of 0.");
  }
  begun_ = true;
  if (position_ >= share_.size()) {
    return std::nullopt;
  }
  const std::size_t count = std::min(batch_size, share_.size() - position_);
  const std::size_t* first = &share_[std::exchange(position_, position_ + count)];
  return std::vector<std::size_t>(first, first + count);
}

void DistributedSampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("progress",
                at::tensor({static_cast<std::int64_t>(epoch_), static_cast<std::int64_t>(position_),
                            std::int64_t{ranks_}},
                           at::kLong),
                /*is_buffer=*/true);
}

void DistributedSampler::load(torch::serialize::InputArchive& archive) {
  at::Tensor progress = at::empty({3}, at::kLong);
  archive.read("progress", progress, /*is_buffer=*/true);
  const auto position = progress[1].item<std::int64_t>();
  if (position != 0 && progress[2].item<std::int64_t>() != ranks_) {
    throw UsageError(
        "DistributedSampler was saved within an epoch on another number of ranks, so its position "
        "means nothing here. Call set_epoch instead.");
  }
  set_epoch(progress[0].item<std::int64_t>());
  position_ = position;
}

}  // namespace isograd

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <isograd/error.h>
#include <isograd/sampler.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <mutex>

#include "data_parallel/share.h"

namespace isograd {

/// Where the copy that has moved last is.
struct DistributedSampler::Progress {
  std::mutex mutex;
  EpochOrder order;
  std::size_t position = 0;
};

DistributedSampler::DistributedSampler(std::size_t dataset_size, const Group& group,
                                       const DistributedSamplerOptions& options)
    : dataset_size_(dataset_size), rank_(group.rank()), ranks_(group.size()), options_(options) {
  set_epoch(0);
}

void DistributedSampler::set_epoch(std::uint64_t epoch) {
  restart(epoch, epoch == epoch_ && !has_run_out_ ? start_ : 0);
}

void DistributedSampler::restart(std::uint64_t epoch, std::size_t start) {
  progress_ = std::make_shared<Progress>();
  begin_pass(epoch, start);
}

void DistributedSampler::begin_pass(std::uint64_t epoch, std::size_t start) {
  share_ = EpochOrder{dataset_size_, options_, epoch, start}.share_of(rank_, ranks_);
  epoch_ = epoch;
  start_ = start;
  begun_ = false;
  has_run_out_ = false;
  position_ = 0;
  share_progress();
}

void DistributedSampler::share_progress() {
  const std::scoped_lock lock(progress_->mutex);
  progress_->order = {dataset_size_, options_, epoch_, start_};
  progress_->position = position_;
}

std::uint64_t DistributedSampler::epoch() const {
  const std::scoped_lock lock(progress_->mutex);
  return progress_->order.epoch;
}

c10::IValue DistributedSampler::state_dict(std::optional<std::size_t> consumed) const {
  const std::scoped_lock lock(progress_->mutex);
  if (!consumed && (progress_->order.epoch != epoch_ || progress_->position != position_)) {
    throw UsageError(
        "A copy of this DistributedSampler, such as a data loader's, has gone further. Give "
        "state_dict the number of samples that this rank has trained on in this pass.");
  }
  return progress_->order.state_after(consumed.value_or(has_run_out_ ? dataset_size_ : position_),
                                      ranks_);
}

void DistributedSampler::load_state_dict(const c10::IValue& state) {
  const EpochOrder order = EpochOrder{dataset_size_, options_}.resumed(state);
  restart(order.epoch, order.start);
}

void DistributedSampler::reset(std::optional<std::size_t> new_size) {
  if (begun_ || new_size.value_or(dataset_size_) != dataset_size_) {
    dataset_size_ = new_size.value_or(dataset_size_);
    begin_pass(begun_ ? epoch_ + 1 : epoch_, 0);
  }
}

std::optional<std::vector<std::size_t>> DistributedSampler::next(std::size_t batch_size) {
  if (batch_size == 0) {
    throw UsageError("DistributedSampler got a batch size of 0.");
  }
  begun_ = true;
  has_run_out_ = batch_size > share_.size() - std::min(position_, share_.size());
  if (position_ >= share_.size()) {
    return std::nullopt;
  }
  const std::size_t count = std::min(batch_size, share_.size() - position_);
  const std::size_t* first = &share_[std::exchange(position_, position_ + count)];
  share_progress();
  return std::vector<std::size_t>(first, first + count);
}

void DistributedSampler::save(torch::serialize::OutputArchive& archive) const {
  archive.write("progress",
                at::tensor({static_cast<std::int64_t>(epoch_), static_cast<std::int64_t>(position_),
                            std::int64_t{ranks_}},
                           at::kLong),
                /*is_buffer=*/true);
  archive.write("start", at::tensor(static_cast<std::int64_t>(start_)), /*is_buffer=*/true);
}

void DistributedSampler::load(torch::serialize::InputArchive& archive) {
  at::Tensor progress = at::empty({3}, at::kLong);
  archive.read("progress", progress, /*is_buffer=*/true);
  const auto position = progress[1].item<std::int64_t>();
  if (position != 0 && progress[2].item<std::int64_t>() != ranks_) {
    throw UsageError(
        "DistributedSampler was saved within an epoch on another number of ranks, so its position "
        "means nothing here. Use state_dict, or call set_epoch instead.");
  }
  // An archive of release 0.1 has no start.
  at::Tensor start;
  const bool has_start = archive.try_read("start", start, /*is_buffer=*/true);
  restart(progress[0].item<std::int64_t>(), has_start ? start.item<std::int64_t>() : 0);
  position_ = position;
  share_progress();
}

}  // namespace isograd

// A message is a description in 64-bit words, followed by the tensors. The description has its own
// length (or -1 for `nullopt`), and then for each tensor its dtype (or -1 if it is undefined),
// flags, number of dimensions and sizes.

#include "pipeline/stage_p2p.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <span>

#include "device/tensors.h"

namespace isograd {
namespace {

using Direction = Transfer::Direction;

/// The receiver must know a transfer's size, so the first always has this many words. A longer
/// description takes a second transfer.
constexpr std::int64_t kFirstWords = 32;
constexpr std::int64_t kMissing = -1;
constexpr std::int64_t kOnDevice = 1;
constexpr std::int64_t kRequiresGradient = 2;

std::vector<std::int64_t> describe(const StageMessage& message) {
  if (!message) {
    return {kMissing};
  }
  std::vector<std::int64_t> words{0};
  for (const at::Tensor& tensor : *message) {
    words.push_back(tensor.defined() ? static_cast<std::int64_t>(tensor.scalar_type()) : kMissing);
    if (tensor.defined()) {
      words.push_back((tensor.is_cpu() ? 0 : kOnDevice) |
                      (tensor.requires_grad() ? kRequiresGradient : 0));
      words.push_back(tensor.dim());
      words.insert(words.end(), tensor.sizes().begin(), tensor.sizes().end());
    }
  }
  words.front() = std::ssize(words);
  return words;
}

at::Tensor new_leaf(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.detach().clone().set_requires_grad(tensor.requires_grad())
                          : tensor;
}

}  // namespace

void StageP2P::check(const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined()) {
      check_readable("The next stage", tensor);
    }
  }
}

void StageP2P::start(const at::Tensor& tensor, int to, int tag) {
  if (tensor.defined() && tensor.numel() > 0) {
    sends_.push_back(comm_->start_transfer(Direction::Send, alias_of(tensor), to, tag));
  }
}

void StageP2P::send(const StageMessage& message, int to, int tag) {
  if (to == comm_->info().rank) {
    own_[tag].push_back(message ? StageMessage(c10::fmap(*message, &new_leaf)) : message);
    return;
  }
  while (!sends_.empty() && sends_.front()->done()) {
    sends_.front()->wait();
    sends_.pop_front();
  }
  std::vector<std::int64_t> words = describe(message);
  words.resize(std::max<std::size_t>(words.size(), kFirstWords));
  const at::Tensor description = at::tensor(words);
  start(flat_view(description, 0, {kFirstWords}), to, tag);
  start(flat_view(description, kFirstWords, {description.numel() - kFirstWords}), to, tag);
  for (const at::Tensor& tensor : message.value_or(std::vector<at::Tensor>())) {
    start(tensor, to, tag);
  }
}

StageMessage StageP2P::receive(int from, int tag) {
  if (from == comm_->info().rank) {
    StageMessage message = std::move(own_.at(tag).front());
    own_.at(tag).pop_front();
    return message;
  }
  const auto take = [&](at::IntArrayRef sizes, at::TensorOptions options) {
    at::Tensor tensor = at::empty(sizes, options);
    if (tensor.numel() > 0) {
      comm_->run_transfer(Direction::Receive, tensor, from, tag);
    }
    return tensor;
  };
  std::vector<std::int64_t> words;
  const auto take_words = [&](std::int64_t count) {
    const at::Tensor received = take({count}, at::kLong);
    std::copy_n(received.const_data_ptr<std::int64_t>(), count, std::back_inserter(words));
  };
  take_words(kFirstWords);
  const std::int64_t length = words.front();
  if (length == kMissing) {
    return std::nullopt;
  }
  take_words(std::max<std::int64_t>(length - kFirstWords, 0));

  std::vector<at::Tensor> tensors;
  for (std::int64_t next = 1; next < length;) {
    const std::int64_t dtype = words[next++];
    if (dtype == kMissing) {
      tensors.emplace_back();
      continue;
    }
    const std::int64_t flags = words[next++];
    const std::int64_t dimensions = words[next++];
    tensors.push_back(take(at::IntArrayRef(words).slice(next, dimensions),
                           at::dtype(static_cast<at::ScalarType>(dtype))
                               .device((flags & kOnDevice) != 0 ? device_ : c10::kCPU)));
    tensors.back().set_requires_grad((flags & kRequiresGradient) != 0);
    next += dimensions;
  }
  return tensors;
}

void StageP2P::flush() {
  for (const CompletionPtr& send : std::exchange(sends_, {})) {
    send->wait();
  }
}

}  // namespace isograd

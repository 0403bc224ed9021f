// A message is a description in 64-bit words, followed by the tensors. The description has its own
// length (or -1 for `nullopt`), and then for each tensor its dtype (or -1 if it is undefined),
// flags, number of dimensions and sizes. The description and the CPU's tensors travel between the
// hosts, and the others from device to device if they can.
//
// A large tensor travels in pieces. A receiver that has no memory for it can then still read it,
// into a buffer of one piece, and so stays in step with the sender.

#include "pipeline/stage_p2p.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/accumulate.h>

#include <new>
#include <span>

#include "comm/agreement.h"
#include "comm/c10d/device_group.h"
#include "compat/tensor.h"
#include "device/tensors.h"

namespace isograd {
namespace {

using Direction = Transfer::Direction;

/// The receiver must know a transfer's size, so the first always has this many words. A longer
/// description takes a second transfer.
constexpr std::int64_t kFirstWords = 32;
constexpr std::int64_t kPieceBytes = std::int64_t{32} << 20;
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

/// Calls `visit(begin, count)` for each piece of a tensor of `elements` elements.
template <typename Visit>
void for_each_piece(std::int64_t elements, at::ScalarType dtype, Visit visit) {
  const std::int64_t most = kPieceBytes / static_cast<std::int64_t>(c10::elementSize(dtype));
  for (std::int64_t begin = 0; begin < elements; begin += most) {
    visit(begin, std::min(most, elements - begin));
  }
}

/// Runs `action` unless `failure` is set, and sets it if an allocator throws. Returns whether the
/// action has succeeded. The communicator's own errors pass, since they are fatal.
template <typename Action>
bool try_allocating(std::exception_ptr& failure, Action action) {
  try {
    if (!failure) {
      action();
    }
  } catch (const c10::Error&) {
    failure = std::current_exception();
  } catch (const std::bad_alloc&) {
    failure = std::current_exception();
  }
  return !failure;
}

void add_pieces(const at::Tensor& tensor, std::vector<at::Tensor>& pieces) {
  for_each_piece(tensor.numel(), tensor.scalar_type(), [&](std::int64_t begin, std::int64_t count) {
    pieces.push_back(flat_view(tensor, begin, {count}));
  });
}

/// Collective. Null unless all stages have accelerators that can reach each other.
DeviceGroup* link_devices(Communicator& comm, c10::Device device, int stages) {
  bool all_have_one = false;
  comm.run("the construction of the pipeline", [&](const CallScope& scope) {
    all_have_one = holds_on_all_ranks(scope, has_streams(device));
  });
  if (!all_have_one || stages == 1) {
    return nullptr;
  }
  comm.link_device(device);
  return comm.device_group();
}

}  // namespace

StageP2P::StageP2P(std::shared_ptr<Communicator> comm, c10::Device device, int stages)
    : comm_(std::move(comm)),
      device_(device),
      device_group_(link_devices(*comm_, device, stages)),
      sink_(at::empty({kPieceBytes}, at::dtype(at::kByte).device(c10::kCPU))),
      device_sink_(sends_block() ? at::empty({kPieceBytes}, at::dtype(at::kByte).device(device))
                                 : at::Tensor()) {}

StageMessage StageP2P::prepare(const std::vector<at::Tensor>& tensors, int to) const {
  return c10::fmap(tensors, [&](const at::Tensor& tensor) -> at::Tensor {
    if (!tensor.defined()) {
      return tensor;
    }
    check_readable("The next stage", tensor);
    if (to == comm_->info().rank) {
      return tensor.detach().clone().set_requires_grad(tensor.requires_grad());
    }
    if (is_contiguous(tensor)) {
      return tensor;
    }
    return contiguous_copy(tensor).set_requires_grad(tensor.requires_grad());
  });
}

void StageP2P::send_from_host(const at::Tensor& tensor, int to, int tag) {
  std::vector<at::Tensor> pieces;
  add_pieces(tensor, pieces);
  for (const at::Tensor& piece : pieces) {
    sends_.push_back(comm_->start_transfer(Direction::Send, piece, to, tag));
  }
}

void StageP2P::send(StageMessage message, int to, int tag) {
  if (to == comm_->info().rank) {
    incoming_[tag].push_back({{std::move(message)}});
    return;
  }
  while (!sends_.empty() && sends_.front()->done()) {
    sends_.front()->wait();
    sends_.pop_front();
  }
  std::vector<std::int64_t> words = describe(message);
  words.resize(std::max<std::size_t>(words.size(), kFirstWords));
  const at::Tensor description = at::tensor(words);
  send_from_host(flat_view(description, 0, {kFirstWords}), to, tag);
  send_from_host(flat_view(description, kFirstWords, {description.numel() - kFirstWords}), to, tag);
  std::vector<at::Tensor> pieces;
  for (const at::Tensor& tensor : message.value_or(std::vector<at::Tensor>())) {
    if (tensor.defined() && !tensor.is_cpu() && sends_block()) {
      record_stream(tensor, device_group_->stream());
      add_pieces(tensor, pieces);
    } else if (tensor.defined()) {
      send_from_host(tensor, to, tag);
    }
  }
  if (!pieces.empty()) {
    wait_stream(device_group_->stream(), current_stream(device_), Safeguard::Input);
    const c10::StreamGuard guard(device_group_->stream());
    device_group_->transfer(comm_->info(), Direction::Send, pieces, to);
  }
}

at::Tensor StageP2P::plan_on_device(at::IntArrayRef sizes, at::TensorOptions options,
                                    std::vector<at::Tensor>& pieces,
                                    std::exception_ptr& failure) const {
  at::Tensor tensor;
  if (try_allocating(failure, [&] { tensor = at::empty(sizes, options); })) {
    add_pieces(tensor, pieces);
    return tensor;
  }
  for_each_piece(c10::multiply_integers(sizes), options.dtype().toScalarType(),
                 [&](std::int64_t /*begin*/, std::int64_t count) {
                   pieces.push_back(tensor_on(device_sink_.storage(), options, {count}));
                 });
  return {};
}

at::Tensor StageP2P::receive_on_host(at::IntArrayRef sizes, at::TensorOptions options, int from,
                                     int tag, std::exception_ptr& failure) {
  const at::ScalarType dtype = options.dtype().toScalarType();
  const auto take = [&](const at::Tensor& piece) {
    comm_->run_transfer(Direction::Receive, piece, from, tag);
  };
  at::Tensor tensor;
  try_allocating(failure, [&] { tensor = at::empty(sizes, options); });
  for_each_piece(c10::multiply_integers(sizes), dtype, [&](std::int64_t begin, std::int64_t count) {
    // A receive to a device allocates memory on the host, before it takes any data.
    if (!try_allocating(failure, [&] { take(flat_view(tensor, begin, {count})); })) {
      take(tensor_on(sink_.storage(), sink_.options().dtype(dtype), {count}));
    }
  });
  return failure ? at::Tensor() : tensor;
}

std::vector<std::int64_t> StageP2P::receive_description(int from, int tag) {
  std::vector<std::int64_t> words;
  const auto take_words = [&](std::int64_t count) {
    const at::Tensor received = at::empty({count}, at::kLong);
    if (count > 0) {
      comm_->run_transfer(Direction::Receive, received, from, tag);
    }
    std::copy_n(received.const_data_ptr<std::int64_t>(), count, std::back_inserter(words));
  };
  take_words(kFirstWords);
  take_words(std::max<std::int64_t>(words.front() - kFirstWords, 0));
  return words;
}

void StageP2P::start_receive(int from, int tag) {
  const std::vector<std::int64_t> words = receive_description(from, tag);
  const std::int64_t length = words.front();
  if (length == kMissing) {
    incoming_[tag].emplace_back();
    return;
  }
  // Memory of that stream can be filled without waiting for the computation.
  const c10::OptionalStreamGuard guard(sends_block() ? std::optional(device_group_->stream())
                                                     : std::nullopt);
  std::exception_ptr failure;
  std::vector<at::Tensor> tensors;
  std::vector<at::Tensor> pieces;
  for (std::int64_t next = 1; next < length;) {
    const std::int64_t dtype = words[next++];
    if (dtype == kMissing) {
      tensors.emplace_back();
      continue;
    }
    const std::int64_t flags = words[next++];
    const std::int64_t dimensions = words[next++];
    const at::TensorOptions options = at::dtype(static_cast<at::ScalarType>(dtype))
                                          .device((flags & kOnDevice) != 0 ? device_ : c10::kCPU);
    const at::IntArrayRef sizes = at::IntArrayRef(words).slice(next, dimensions);
    tensors.push_back((flags & kOnDevice) != 0 && sends_block()
                          ? plan_on_device(sizes, options, pieces, failure)
                          : receive_on_host(sizes, options, from, tag, failure));
    if (!failure) {
      tensors.back().set_requires_grad((flags & kRequiresGradient) != 0);
    }
    next += dimensions;
  }
  EventPtr arrival;
  if (!pieces.empty()) {
    device_group_->transfer(comm_->info(), Direction::Receive, pieces, from);
    arrival = record_event(device_group_->stream());
  }
  incoming_[tag].push_back({{failure ? StageMessage() : std::move(tensors), failure}, arrival});
}

StageP2P::Received StageP2P::receive(int from, int tag) {
  if (!has_started_receive(tag)) {
    start_receive(from, tag);
  }
  Incoming incoming = std::move(incoming_[tag].front());
  incoming_[tag].pop_front();
  if (incoming.arrival && incoming.received.message) {
    wait_event(current_stream(device_), *incoming.arrival, Safeguard::Result);
    for (const at::Tensor& tensor : *incoming.received.message) {
      record_stream(tensor);
    }
  }
  return std::move(incoming.received);
}

void StageP2P::flush() {
  for (const CompletionPtr& send : std::exchange(sends_, {})) {
    send->wait();
  }
  if (sends_block()) {
    wait_stream(current_stream(device_), device_group_->stream(), Safeguard::Result);
  }
}

}  // namespace isograd

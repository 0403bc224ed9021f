#pragma once

#include <ATen/core/Tensor.h>

#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "comm/communicator.h"
#include "device/streams.h"

namespace isograd {

/// Activations or their gradients, of any sizes and dtypes. Some may be undefined. A stage that has
/// stopped after a failure sends `nullopt`.
using StageMessage = std::optional<std::vector<at::Tensor>>;

/// Carries messages between stages. Messages with the same tag arrive in order.
class StageP2P {
 public:
  struct Received {
    /// Each tensor is a new leaf, which requires a gradient if the one that was sent does.
    StageMessage message;
    /// Set if there was no memory for the message, which has then been read and dropped.
    std::exception_ptr failure;
  };

  /// Collective. A tensor that was not on the sender's CPU arrives on `device`.
  StageP2P(std::shared_ptr<Communicator> comm, c10::Device device, int stages);

  /// Whether tensors go from device to device. A send then waits for its receive, on the device and
  /// perhaps on the host, and transfers wait for each other.
  [[nodiscard]] bool sends_block() const { return device_group_ != nullptr; }

  /// Checks the tensors and makes the copies that `send` needs. If it throws, nothing has been
  /// sent.
  [[nodiscard]] StageMessage prepare(const std::vector<at::Tensor>& tensors, int to) const;
  /// Takes `nullopt` or a result of `prepare`. The tensors must stay as they are until they have
  /// arrived.
  void send(StageMessage message, int to, int tag);

  /// Blocks until `from` has begun to send its next message with that tag, for a later `receive`.
  void start_receive(int from, int tag);
  [[nodiscard]] bool has_started_receive(int tag) { return !incoming_[tag].empty(); }
  /// The result can be used on the current stream.
  Received receive(int from, int tag);
  /// Blocks until every send has completed, or is ahead of the current stream's later work.
  void flush();

 private:
  struct Incoming {
    Received received;
    /// Set if some tensors are still on their way between devices.
    EventPtr arrival;
  };

  void send_from_host(const at::Tensor& tensor, int to, int tag);
  std::vector<std::int64_t> receive_description(int from, int tag);
  /// These two return a new tensor. If `failure` is or becomes set, they drop the data and return
  /// nothing. The second only adds to the `pieces` that are to be received.
  at::Tensor receive_on_host(at::IntArrayRef sizes, at::TensorOptions options, int from, int tag,
                             std::exception_ptr& failure);
  at::Tensor plan_on_device(at::IntArrayRef sizes, at::TensorOptions options,
                            std::vector<at::Tensor>& pieces, std::exception_ptr& failure) const;

  const std::shared_ptr<Communicator> comm_;
  const c10::Device device_;
  /// Null if tensors go through the host.
  DeviceGroup* const device_group_;
  /// These take the pieces of a message that is dropped. Until then the first one's pages are never
  /// touched.
  const at::Tensor sink_;
  const at::Tensor device_sink_;
  std::deque<CompletionPtr> sends_;
  /// By tag. It also has the messages that this rank has sent to itself, as an interleaved pipeline
  /// of one stage does.
  std::map<int, std::deque<Incoming>> incoming_;
};

}  // namespace isograd

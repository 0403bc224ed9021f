#pragma once

#include <ATen/core/Tensor.h>

#include <deque>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "comm/communicator.h"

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

  /// A tensor that was not on the sender's CPU arrives on `device`.
  StageP2P(std::shared_ptr<Communicator> comm, c10::Device device);

  /// Checks the tensors and makes the copies that `send` needs. If it throws, nothing has been
  /// sent.
  [[nodiscard]] StageMessage prepare(const std::vector<at::Tensor>& tensors, int to) const;
  /// Takes `nullopt` or a result of `prepare`. Never blocks. The tensors must stay as they are
  /// until they have arrived.
  void send(StageMessage message, int to, int tag);
  Received receive(int from, int tag);
  /// Blocks until every send has completed.
  void flush();

 private:
  void start(const at::Tensor& tensor, int to, int tag);
  /// Receives one tensor. If `failure` is or becomes set, it drops the data and returns nothing.
  at::Tensor receive_tensor(at::IntArrayRef sizes, at::TensorOptions options, int from, int tag,
                            std::exception_ptr& failure);

  const std::shared_ptr<Communicator> comm_;
  const c10::Device device_;
  /// Takes the pieces of a message that is dropped. Until then its pages are never touched.
  const at::Tensor sink_;
  std::deque<CompletionPtr> sends_;
  /// By tag, the messages that this rank has sent to itself, as an interleaved pipeline of one
  /// stage does.
  std::map<int, std::deque<StageMessage>> own_;
};

}  // namespace isograd

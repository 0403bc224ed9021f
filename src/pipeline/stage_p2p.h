#pragma once

#include <ATen/core/Tensor.h>

#include <deque>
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
  /// A tensor that was not on the sender's CPU arrives on `device`.
  StageP2P(std::shared_ptr<Communicator> comm, c10::Device device)
      : comm_(std::move(comm)), device_(device) {}

  /// Throws a `UsageError` unless `send` can take the tensors.
  static void check(const std::vector<at::Tensor>& tensors);
  /// Never blocks. The tensors must stay as they are until they have arrived.
  void send(const StageMessage& message, int to, int tag);
  /// Each tensor is a new leaf, which requires a gradient if the one that was sent does.
  StageMessage receive(int from, int tag);
  /// Blocks until every send has completed.
  void flush();

 private:
  void start(const at::Tensor& tensor, int to, int tag);

  const std::shared_ptr<Communicator> comm_;
  const c10::Device device_;
  std::deque<CompletionPtr> sends_;
  /// By tag, the messages that this rank has sent to itself, as an interleaved pipeline of one
  /// stage does.
  std::map<int, std::deque<StageMessage>> own_;
};

}  // namespace isograd

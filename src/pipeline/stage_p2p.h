#pragma once

#include <ATen/core/Tensor.h>

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "comm/communicator.h"

namespace isograd {

/// Tensors of any sizes and dtypes, some perhaps undefined. Empty in place of what a stage could
/// not compute.
using StageMessage = std::optional<std::vector<at::Tensor>>;

/// Carries messages between stages. Those with one tag arrive in order.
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
  /// Blocks until all that was sent has left.
  void flush();

 private:
  void start(const at::Tensor& tensor, int to, int tag);

  const std::shared_ptr<Communicator> comm_;
  const c10::Device device_;
  std::deque<CompletionPtr> sends_;
  /// By tag, what this rank has sent to itself. Parts may be neighbours on one stage.
  std::map<int, std::deque<StageMessage>> own_;
};

}  // namespace isograd

#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "comm/call_queue.h"
#include "comm/p2p_transport.h"
#include "comm/staging.h"

namespace isograd {

class CallCounters;

/// A communicator's sends and receives. It checks their arguments, and converts between tensors of
/// any layout or device and the contiguous CPU tensors that a `P2PTransport` takes. Thread-safe.
class P2P {
 public:
  P2P(std::shared_ptr<Job> job, std::shared_ptr<const GroupInfo> info, CallCounters& counters,
      std::unique_ptr<P2PTransport> transport);

  /// Returns the other rank.
  int run(Transfer::Direction direction, const at::Tensor& tensor, int peer, int tag);
  CompletionPtr start(Transfer::Direction direction, const at::Tensor& tensor, int peer, int tag);
  /// Returns the asynchronous sends that may still be pending, and forgets them.
  std::vector<CompletionPtr> take_sends();

 private:
  /// How many transfers with one peer have ended.
  struct Traffic {
    std::atomic<std::uint64_t> sent{0};
    std::atomic<std::uint64_t> received{0};
  };
  struct PreparedTransfer {
    Transfer transfer;
    /// Finished when the transfer ends.
    CompletionPtr completion;
    /// For a send from a device, the copy to the host, which must end before the transfer starts.
    std::optional<HostCopy> source;
  };

  void check(Transfer::Direction direction, const at::Tensor& tensor, int peer, int tag) const;
  PreparedTransfer prepare(Transfer::Direction direction, const at::Tensor& tensor, int peer,
                           int tag);
  void prepare_send(PreparedTransfer& prepared, const at::Tensor& tensor);
  void prepare_receive(PreparedTransfer& prepared, const at::Tensor& tensor);
  [[nodiscard]] std::function<WaitTarget()> target_of(const Transfer& transfer) const;

  const std::shared_ptr<Job> job_;
  /// Shared with completions, which may outlive the communicator.
  const std::shared_ptr<const GroupInfo> info_;
  CallCounters& counters_;
  /// By peer. Shared with the transfers' callbacks.
  const std::shared_ptr<std::vector<Traffic>> traffic_;
  std::mutex sends_mutex_;
  std::vector<CompletionPtr> sends_;
  // These have threads, which use the members above.
  const std::unique_ptr<P2PTransport> transport_;
  /// Sends that wait for their copy from a device. Later sends queue here too, to keep the order.
  CallQueue device_sends_;
};

}  // namespace isograd

#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "comm/operation.h"
#include "device/streams.h"

namespace isograd {

/// Plain memory on the host that stands in for a device's tensor.
class HostCopy {
 public:
  enum class Start : std::uint8_t { WithValues, Blank };

  /// Works on the current stream. The host waits only for a lazy device.
  HostCopy(const at::Tensor& tensor, Start start);

  /// Blocks until the values have arrived. Any thread may call.
  void await() const;
  [[nodiscard]] const at::Tensor& host() const { return host_; }
  /// Makes the host's values the tensor's, for work on the current stream. Only the first call
  /// copies, and it releases the memory.
  void deliver();

 private:
  c10::Device device_;
  at::Tensor tensor_;
  at::Tensor host_;
  /// Marks the last use of the tensor. Null on a lazy device.
  EventPtr last_use_;
};

/// A collective on a device's tensors that goes through the host.
class StagedOperation {
 public:
  /// Starts to copy the input, on the current stream.
  explicit StagedOperation(const Operation& operation);

  /// Blocks until the input has arrived, and returns the collective on the host's copies.
  [[nodiscard]] const Operation& await() const;
  /// After that collective, as `HostCopy::deliver` for its result.
  void deliver();

 private:
  Operation on_host_;
  std::optional<HostCopy> input_;
  std::optional<HostCopy> output_;
};

}  // namespace isograd

#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "comm/operation.h"
#include "device/streams.h"

namespace isograd {

/// A contiguous CPU tensor that a transport reads or writes in place of a device's tensor.
class HostCopy {
 public:
  enum class Start : std::uint8_t { WithValues, Blank };

  /// With `WithValues`, starts copying the tensor to the host on the current stream. Blocks only
  /// for a lazy device.
  HostCopy(const at::Tensor& tensor, Start start);

  /// Blocks until the values have arrived. Any thread may call.
  void await() const;
  [[nodiscard]] bool has_arrived() const { return !last_use_ || has_ended(*last_use_); }
  [[nodiscard]] const at::Tensor& host() const { return host_; }
  /// Copies the host's values to the device's tensor, in time for later work on the current stream.
  /// Only the first call copies and releases the memory. Later calls only order their stream after
  /// it.
  void deliver();

 private:
  c10::Device device_;
  at::Tensor tensor_;
  at::Tensor host_;
  /// Recorded after the latest copy to or from the tensor. Null on a lazy device.
  EventPtr last_use_;
};

/// A collective on a device's tensors that goes through the host.
class StagedOperation {
 public:
  /// Starts to copy the input, on the current stream.
  explicit StagedOperation(const Operation& operation);

  /// Blocks until the input has arrived, and returns the collective on the host's copies.
  [[nodiscard]] const Operation& await() const;
  /// Call it after that collective. Copies the result to the device, as `HostCopy::deliver` does.
  void deliver();

 private:
  Operation on_host_;
  std::optional<HostCopy> input_;
  std::optional<HostCopy> output_;
};

}  // namespace isograd

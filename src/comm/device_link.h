#pragma once

#include <c10/core/Stream.h>

#include <memory>
#include <optional>
#include <string>

#include "comm/group_info.h"
#include "comm/job_context.h"

namespace isograd {

class DeviceGroup;
class Transport;

/// How a communicator carries the tensors of one device: on the device itself where it can, and
/// through the host otherwise. Does not change once it is made.
class DeviceLink {
 public:
  /// Collective. Says so on stderr if an accelerator's tensors must go through the host.
  DeviceLink(const JobContext& context, const GroupInfo& info, c10::Device device);
  ~DeviceLink();

  [[nodiscard]] c10::Device device() const { return device_; }
  /// Where asynchronous calls run. A lazy device has none.
  [[nodiscard]] std::optional<c10::Stream> stream() const { return stream_; }
  /// Null if the device's tensors go through the host.
  [[nodiscard]] DeviceGroup* group() const { return group_.get(); }
  /// The transport on the device, or null if there is none or it cannot do this call.
  [[nodiscard]] Transport* transport_for(const Signature& signature) const;

 private:
  c10::Device device_;
  std::optional<c10::Stream> stream_;
  std::shared_ptr<DeviceGroup> group_;
  std::unique_ptr<Transport> transport_;
};

/// Collective. `identity` names this rank's device, such as by its UUID, and is empty if it has
/// none. Returns "ranks 0 and 1 share the device ..." if some do, and nothing otherwise.
std::string find_shared_device(const GroupInfo& info, const std::string& identity);

}  // namespace isograd

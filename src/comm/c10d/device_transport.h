#pragma once

#include <memory>

#include "comm/transport.h"

namespace isograd {

class DeviceGroup;

/// A transport for the tensors of `group`'s device. Both arguments must outlive it.
///
/// Unlike the host's transports, it only puts each call on the current stream, and compares no
/// signatures.
std::unique_ptr<Transport> make_device_transport(const GroupInfo& info, DeviceGroup& group);

/// Whether a device's transport gives the result that the host's transports do, within rounding.
bool device_transport_can_do(const Signature& signature);

}  // namespace isograd

#pragma once

#include <c10/core/Device.h>

#include <memory>

#include "comm/c10d/process_group_factory.h"
#include "comm/transport.h"

namespace isograd {

/// Collective. A transport for tensors on `device`, over a process group that `factory` makes.
///
/// Unlike the host's transports, it only puts each call on the current stream, and compares no
/// signatures. All ranks must launch the calls of all communicators in one order.
std::unique_ptr<Transport> make_device_transport(const GroupInfo& info,
                                                 const ProcessGroupFactory& factory,
                                                 c10::Device device);

/// Whether a device's transport gives the result that the host's transports do, within rounding.
bool device_transport_can_do(const Signature& signature);

}  // namespace isograd

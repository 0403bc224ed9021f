#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "comm/communicator.h"

namespace isograd {

/// Collective. Gives `tensors` the values that they have on `root`, and sends the small ones
/// together. It skips sparse and sealed tensors. Autograd does not see the writes, so a graph that
/// saved one of the tensors stays usable. Errors call the broadcast `what`.
void broadcast_coalesced(const CallScope& scope, std::span<const at::Tensor> tensors, int root,
                         const char* what);

}  // namespace isograd

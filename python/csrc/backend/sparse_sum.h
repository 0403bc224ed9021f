#pragma once

#include "backend/work.h"
#include "comm/communicator.h"

namespace isograd::python {

/// Collective. Starts replacing the sparse COO `tensor` with its sum or average over all ranks.
c10::intrusive_ptr<BackendWork> start_sparse_sum(Communicator& comm, const at::Tensor& tensor,
                                                 ReduceOp op);

}  // namespace isograd::python

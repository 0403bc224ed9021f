#pragma once

#include <ATen/core/Tensor.h>
#include <isograd/group.h>
#include <mpi.h>

#include <functional>
#include <string>
#include <vector>

namespace bench {

using Program = std::function<void(const isograd::Group&, const std::vector<std::string>&)>;

/// The body of `main`. Starts MPI and isograd with one compute thread, and calls `program` with the
/// world and the arguments. An exception on any rank is printed and ends the whole job.
int run_under_mpi(int argc, char** argv, const Program& program);

/// Collective. Sums a contiguous float32 tensor in place.
void mpi_sum(const at::Tensor& tensor, MPI_Comm communicator = MPI_COMM_WORLD);

}  // namespace bench

#pragma once

#include <mpi.h>

#include <string>
#include <vector>

namespace bench {

struct TunedCommunicator {
  std::string algorithm;
  /// A copy of the world, which lasts until `MPI_Finalize`.
  MPI_Comm handle;
};

/// Collective. A communicator on which Open MPI chooses the all-reduce algorithm, and one for each
/// algorithm that can beat its choice. Needs `--mca coll_tuned_use_dynamic_rules 1`.
std::vector<TunedCommunicator> tuned_communicators();

}  // namespace bench

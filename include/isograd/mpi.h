#pragma once

// For programs that use MPI. The program links MPI; the library does not.

#include <isograd/detail/init_over.h>
#include <isograd/error.h>
#include <isograd/group.h>
#include <isograd/init.h>
#include <mpi.h>

#include <concepts>
#include <string>

namespace isograd {

/// Starts a job of the ranks of `communicator`, in its order, and returns their group. Collective
/// over it and blocking. If one rank cannot start, all throw. MPI is not used after the call.
///
/// It reads no launcher's variables, and `options` may give no rank or size. Rank 0's `address`, if
/// it has one, must be `tcp://HOST:PORT`.
template <std::same_as<MPI_Comm> MpiComm>  // `init({})` must not mean a null communicator.
Group init(MpiComm communicator, const InitOptions& options = {}) {
  const auto check = [](int code) {
    if (code != MPI_SUCCESS) {
      std::string reason(MPI_MAX_ERROR_STRING, '\0');
      int length = 0;
      MPI_Error_string(code, reason.data(), &length);
      throw Error("MPI failed in init: " + reason.substr(0, length));
    }
  };
  int initialized = 0;
  int finalized = 0;
  check(MPI_Initialized(&initialized));
  check(MPI_Finalized(&finalized));
  if (initialized == 0 || finalized != 0) {
    throw UsageError("Call init with a communicator after MPI_Init and before MPI_Finalize.");
  }
  if (communicator == MPI_COMM_NULL) {
    throw UsageError("init got MPI_COMM_NULL. Call it only on the ranks of the communicator.");
  }
  int is_inter = 0;
  check(MPI_Comm_test_inter(communicator, &is_inter));
  if (is_inter != 0) {
    throw UsageError("init got an intercommunicator. Merge it with MPI_Intercomm_merge first.");
  }
  int rank = 0;
  int size = 0;
  check(MPI_Comm_rank(communicator, &rank));
  check(MPI_Comm_size(communicator, &size));
  const auto all_gather = [&](const void* own, void* all, int bytes) {
    check(MPI_Allgather(own, bytes, MPI_BYTE, all, bytes, MPI_BYTE, communicator));
  };
  return detail::init_over(all_gather, rank, size, options);
}

}  // namespace isograd

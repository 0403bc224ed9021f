// This only has to compile, since the program is not started by mpirun.

#include <isograd/mpi.h>

#include <concepts>

static_assert(requires(MPI_Comm communicator, const isograd::InitOptions& options) {
  { isograd::init(communicator) } -> std::same_as<isograd::Group>;
  { isograd::init(communicator, options) } -> std::same_as<isograd::Group>;
});

#include "mpi_job.h"

#include <isograd/init.h>
#include <torch/torch.h>

#include <cstdlib>
#include <exception>
#include <iostream>

namespace bench {

int run_under_mpi(int argc, char** argv, const Program& program) {
  // Repeating a step drives optimizer state towards denormals, which are slow on some CPUs. Threads
  // inherit the setting, so it comes first.
  at::globalContext().setFlushDenormal(true);
  torch::set_num_threads(1);
  // Other threads never call MPI, and any higher level would make Open MPI take locks.
  MPI_Init(&argc, &argv);
  try {
    program(isograd::init(), {argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << c10::str(argv[0], ": ", error.what(), '\n');
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  }
  MPI_Finalize();
  return EXIT_SUCCESS;
}

void mpi_sum(const at::Tensor& tensor, MPI_Comm communicator) {
  MPI_Allreduce(MPI_IN_PLACE, tensor.data_ptr(), static_cast<int>(tensor.numel()), MPI_FLOAT,
                MPI_SUM, communicator);
}

}  // namespace bench

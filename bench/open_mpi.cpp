#include "open_mpi.h"

#include <array>
#include <stdexcept>

namespace bench {
namespace {

struct Algorithm {
  const char* name;
  int number;  // As `ompi_info --param coll tuned --level 9` lists it.
  int segment_bytes = 0;
};

// The default comes last, so that it stays in force.
constexpr std::array<Algorithm, 5> kAlgorithms{{{"recursive doubling", 3},
                                                {"ring", 4},
                                                {"segmented ring", 5, 256 << 10},
                                                {"Rabenseifner", 6},
                                                {"default", 0}}};

void set_variable(const std::string& name, int value) {
  int index = 0;
  int count = 0;
  MPI_T_cvar_handle handle{};
  if (MPI_T_cvar_get_index(name.c_str(), &index) != MPI_SUCCESS ||
      MPI_T_cvar_handle_alloc(index, nullptr, &handle, &count) != MPI_SUCCESS ||
      MPI_T_cvar_write(handle, &value) != MPI_SUCCESS) {
    throw std::runtime_error("Cannot set " + name + ". The benchmark needs Open MPI.");
  }
  MPI_T_cvar_handle_free(&handle);
}

}  // namespace

std::vector<TunedCommunicator> tuned_communicators() {
  int provided = 0;
  MPI_T_init_thread(MPI_THREAD_SINGLE, &provided);
  std::vector<TunedCommunicator> communicators;
  for (const Algorithm& algorithm : kAlgorithms) {
    // A communicator keeps the values that these have when it is made.
    set_variable("coll_tuned_allreduce_algorithm", algorithm.number);
    set_variable("coll_tuned_allreduce_algorithm_segmentsize", algorithm.segment_bytes);
    MPI_Comm handle = MPI_COMM_NULL;
    MPI_Comm_dup(MPI_COMM_WORLD, &handle);
    communicators.push_back({algorithm.name, handle});
  }
  MPI_T_finalize();
  return communicators;
}

}  // namespace bench

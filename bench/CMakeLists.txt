set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)

add_library(bench_common OBJECT gloo.cpp mpi_job.cpp rounds.cpp trainer.cpp workloads.cpp)
isograd_torch_target(bench_common)
target_link_libraries(bench_common
  PUBLIC isograd::isograd MPI::MPI_CXX PRIVATE isograd_gloo_headers isograd_json)

# Defines the program bench_<suite>, which run.py starts.
function(isograd_benchmark suite)
  add_executable(bench_${suite} ${ARGN})
  isograd_torch_target(bench_${suite})
  target_link_libraries(bench_${suite} PRIVATE bench_common)
endfunction()

isograd_benchmark(all_reduce all_reduce.cpp open_mpi.cpp)
isograd_benchmark(sharded_step sharded_step.cpp)
isograd_benchmark(step step.cpp torch_reducer.cpp)

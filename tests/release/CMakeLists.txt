add_executable(release_program
  cpp/collectives.cpp cpp/data_parallel.cpp cpp/jobs.cpp cpp/main.cpp cpp/pipeline.cpp cpp/rpc.cpp
  cpp/sharding.cpp cpp/verify.cpp)
isograd_torch_target(release_program)
target_link_libraries(release_program PRIVATE isograd)
add_dependencies(release_program isograd_cli)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_FOUND)
  target_sources(release_program PRIVATE cpp/mpi.cpp)
  target_link_libraries(release_program PRIVATE MPI::MPI_CXX)
endif()

# pytest runs the program too, but not under the sanitizers.
set(run [[rm -rf "$2" && mkdir "$2" && "$0" run -n 3 "$1" "$2"]])
add_test(NAME Release.Cpp COMMAND sh -c ${run}
  $<TARGET_FILE:isograd_cli> $<TARGET_FILE:release_program> ${CMAKE_CURRENT_BINARY_DIR}/files)
set_tests_properties(Release.Cpp PROPERTIES TIMEOUT 300)

# What the Python tests of launchers run.

add_library(test_faults MODULE faults.cpp)
isograd_torch_target(test_faults)
target_link_libraries(test_faults PRIVATE isograd)

function(isograd_mpi_program name mpi)
  add_executable(${name} start_from_mpi.cpp)
  isograd_torch_target(${name})
  target_link_libraries(${name} PRIVATE isograd ${mpi})
endfunction()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_FOUND)
  isograd_mpi_program(start_from_mpi MPI::MPI_CXX)
endif()

# Debian installs MPICH beside Open MPI, which stays the default.
find_package(PkgConfig QUIET)
if(PKG_CONFIG_FOUND)
  pkg_check_modules(mpich QUIET IMPORTED_TARGET mpich)
endif()
if(mpich_FOUND)
  isograd_mpi_program(start_from_mpich PkgConfig::mpich)
  target_compile_definitions(start_from_mpich PRIVATE MPICH_SKIP_MPICXX)
endif()

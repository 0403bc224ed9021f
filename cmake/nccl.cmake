# Defines isograd_nccl_headers, with which a file can include ProcessGroupNCCL.hpp, if the NCCL part
# is to be built. It needs no CUDA compiler.
#
# The headers must be those that LibTorch was built with, so the packages that pip installs beside
# torch come before a toolkit. They lack the folder crt/, which Triton has too.

if(NOT ISOGRAD_NCCL)
  return()
endif()

file(GLOB _beside_torch "${isograd_torch_root}/../nvidia/*/include")
set(_places ${_beside_torch} "${isograd_torch_root}/../triton/backends/nvidia/include"
  "${isograd_torch_root}/include" ${CUDAToolkit_ROOT} $ENV{CUDA_HOME} /usr/local/cuda $ENV{NCCL_ROOT})
set(_folders "")
set(_missing "")
foreach(_header cuda_runtime_api.h cublas_v2.h cusparse.h cusolverDn.h nccl.h crt/host_defines.h)
  unset(_folder)
  find_path(_folder ${_header} HINTS ${_places} PATH_SUFFIXES include NO_CACHE)
  if(_folder)
    list(APPEND _folders "${_folder}")
  else()
    list(APPEND _missing ${_header})
  endif()
endforeach()
if(NOT TARGET isograd::torch_cuda)
  set(_missing "a LibTorch with CUDA")
endif()

if(_missing)
  list(JOIN _missing ", " _missing)
  if(NOT ISOGRAD_NCCL STREQUAL "AUTO")
    message(FATAL_ERROR "The NCCL part needs ${_missing}. Set CUDA_HOME and NCCL_ROOT, or pass "
      "-DISOGRAD_NCCL=OFF.")
  endif()
  message(STATUS "Leaving out the NCCL part, which needs ${_missing}")
  return()
endif()

# Only a toolkit has this header. The 16-bit float types use it to choose between device and host code.
unset(_folder)
find_path(_folder nv/target HINTS ${_places} PATH_SUFFIXES include NO_CACHE)
if(NOT _folder)
  set(_folder "${PROJECT_BINARY_DIR}/host-only")
  file(CONFIGURE OUTPUT "${_folder}/nv/target"
    CONTENT "#define NV_IF_ELSE_TARGET(condition, on_device, ...) { __VA_ARGS__ }\n")
endif()
list(APPEND _folders "${_folder}")

list(REMOVE_DUPLICATES _folders)
add_library(isograd_nccl_headers INTERFACE IMPORTED)
target_include_directories(isograd_nccl_headers INTERFACE ${_folders})
target_compile_definitions(isograd_nccl_headers INTERFACE USE_C10D_NCCL)

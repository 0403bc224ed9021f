# Defines isograd::torch, the CPU part of LibTorch, and isograd::torch_cuda if it has a CUDA part,
# and sets isograd_torch_version. On failure it sets isograd_torch_problem instead. Both the build
# and the installed package use this file.
#
# find_package(Torch) is avoided because it fails for PyPI's torch on a machine without the CUDA
# toolkit. The search covers Torch_ROOT, CMAKE_PREFIX_PATH (the LibTorch folder, or the value of
# torch.utils.cmake_prefix_path), isograd_torch_hint, and the torch of the python3 on PATH.

set(isograd_torch_problem "")

set(_roots ${Torch_ROOT} $ENV{Torch_ROOT} ${TORCH_INSTALL_PREFIX})
foreach(_prefix IN LISTS CMAKE_PREFIX_PATH)
  list(APPEND _roots "${_prefix}" "${_prefix}/../..")
endforeach()
find_library(ISOGRAD_TORCH_LIBRARY torch_cpu
  HINTS ${_roots} ${isograd_torch_hint} PATH_SUFFIXES lib NO_DEFAULT_PATH)
if(NOT ISOGRAD_TORCH_LIBRARY)
  execute_process(
    COMMAND python3 -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE _python_torch OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  find_library(ISOGRAD_TORCH_LIBRARY torch_cpu HINTS ${_python_torch} PATH_SUFFIXES lib)
endif()
if(NOT ISOGRAD_TORCH_LIBRARY)
  set(isograd_torch_problem
    "LibTorch was not found. Pass -DTorch_ROOT=<the folder that holds lib/libtorch_cpu.so>.")
  return()
endif()

get_filename_component(isograd_torch_library_dir "${ISOGRAD_TORCH_LIBRARY}" DIRECTORY)
get_filename_component(isograd_torch_library_dir "${isograd_torch_library_dir}" ABSOLUTE)
get_filename_component(isograd_torch_root "${isograd_torch_library_dir}" DIRECTORY)
set(_include "${isograd_torch_root}/include")
set(_api "${_include}/torch/csrc/api/include")

set(_defines "")
foreach(_header "${_include}/torch/headeronly/version.h" "${_api}/torch/version.h")
  if(EXISTS "${_header}")
    file(STRINGS "${_header}" _lines REGEX "^#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
    list(APPEND _defines ${_lines})
  endif()
endforeach()
string(REGEX MATCHALL "[0-9]+" _numbers "${_defines}")
list(JOIN _numbers "." isograd_torch_version)
if(NOT isograd_torch_version)
  set(isograd_torch_problem "${ISOGRAD_TORCH_LIBRARY} has no headers in ${_include}.")
  return()
endif()
if(isograd_torch_version VERSION_LESS 2.9)
  set(isograd_torch_problem
    "isograd needs LibTorch 2.9 or later, but ${isograd_torch_root} holds ${isograd_torch_version}.")
  return()
endif()

if(NOT TARGET isograd::torch)
  add_library(isograd::torch INTERFACE IMPORTED)
  set_target_properties(isograd::torch PROPERTIES
    INTERFACE_INCLUDE_DIRECTORIES "${_include};${_api}"
    INTERFACE_COMPILE_DEFINITIONS "USE_DISTRIBUTED;USE_C10D_GLOO"
    INTERFACE_COMPILE_FEATURES cxx_std_20
    INTERFACE_LINK_LIBRARIES
      "${isograd_torch_library_dir}/libtorch_cpu.so;${isograd_torch_library_dir}/libc10.so")
endif()

set(_cuda "${isograd_torch_library_dir}/libtorch_cuda.so")
if(EXISTS "${_cuda}" AND NOT TARGET isograd::torch_cuda)
  # A program calls none of its symbols, so the linker would drop it, and with it the device.
  add_library(isograd::torch_cuda INTERFACE IMPORTED)
  set_target_properties(isograd::torch_cuda PROPERTIES INTERFACE_LINK_LIBRARIES
    "-Wl,--push-state,--no-as-needed,${_cuda},--pop-state;${isograd_torch_library_dir}/libc10_cuda.so;isograd::torch")
endif()

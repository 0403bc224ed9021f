# Prepares the build of the Python package, against the torch that Python imports.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

if(NOT Torch_ROOT)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
      "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE Torch_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  if(NOT Torch_ROOT)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no torch. Install it first.")
  endif()
endif()

# Under pip, Ninja would start a compiler for each core, whatever the memory.
if(SKBUILD AND NOT DEFINED ENV{CMAKE_BUILD_PARALLEL_LEVEL})
  cmake_host_system_information(RESULT _mib QUERY TOTAL_PHYSICAL_MEMORY)
  math(EXPR _compilers "${_mib} / 2560")
  if(_compilers LESS 1)
    set(_compilers 1)
  endif()
  set_property(GLOBAL APPEND PROPERTY JOB_POOLS compilers=${_compilers})
  set(CMAKE_JOB_POOL_COMPILE compilers)
endif()

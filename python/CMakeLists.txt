set(site ${CMAKE_CURRENT_BINARY_DIR}/site)

# The extension shares types with torch's own, so it must use the same pybind11. Builds that ship
# none, such as conda-forge's, use that of their environment.
find_path(ISOGRAD_PYBIND11_INCLUDE_DIR pybind11/pybind11.h REQUIRED
  HINTS ${isograd_torch_root}/include ${Python_SITELIB}/pybind11/include ${Python_INCLUDE_DIRS}/..)
find_library(isograd_torch_python torch_python REQUIRED NO_CACHE NO_DEFAULT_PATH
  HINTS ${isograd_torch_library_dir} ${Torch_ROOT}/lib)

Python_add_library(isograd_python MODULE WITH_SOABI
  csrc/backend.cpp
  csrc/backend/backend.cpp
  csrc/backend/operation_list.cpp
  csrc/backend/sparse_sum.cpp
  csrc/backend/work.cpp
  csrc/communicator.cpp
  csrc/checkpoint.cpp
  csrc/data_parallel.cpp
  csrc/dist_autograd.cpp
  csrc/elastic.cpp
  csrc/error.cpp
  csrc/interpreter.cpp
  csrc/interrupt.cpp
  csrc/long_runs.cpp
  csrc/module.cpp
  csrc/module_model.cpp
  csrc/pipeline.cpp
  csrc/python_optimizer.cpp
  csrc/rpc.cpp
  csrc/rpc_values.cpp
  csrc/sharded_optimizer.cpp
  csrc/sharded_parameters.cpp
  csrc/tensor_parallel.cpp
  csrc/trace.cpp
  csrc/values.cpp
  csrc/verify.cpp)
isograd_torch_target(isograd_python)
set_target_properties(isograd_python PROPERTIES
  OUTPUT_NAME _C
  LIBRARY_OUTPUT_DIRECTORY $<1:${site}/isograd>
  INSTALL_RPATH "$ORIGIN/${CMAKE_INSTALL_LIBDIR};$ORIGIN/../torch/lib")
target_include_directories(isograd_python PRIVATE csrc)
target_include_directories(isograd_python SYSTEM PRIVATE ${ISOGRAD_PYBIND11_INCLUDE_DIR})
target_link_libraries(isograd_python PRIVATE isograd_internal ${isograd_torch_python})
if(TARGET isograd_cuda)
  add_dependencies(isograd_python isograd_cuda)
endif()

file(CONFIGURE OUTPUT ${site}/_isograd_build.py CONTENT [[
"""Written by the build."""

VERSION = "@PROJECT_VERSION@"
TORCH_VERSION = "@isograd_torch_version@"
]] @ONLY)

if(SKBUILD)
  install(TARGETS isograd_python DESTINATION .)
  install(FILES ${site}/_isograd_build.py _isograd_loader.py DESTINATION ${SKBUILD_PLATLIB_DIR})
  return()
endif()

# With site/ on PYTHONPATH, Python finds this tree's sources and this build's extension.
file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/_isograd_loader.py ${site}/_isograd_loader.py SYMBOLIC)
file(CONFIGURE OUTPUT ${site}/isograd/__init__.py CONTENT [[
__path__.insert(0, "@CMAKE_CURRENT_SOURCE_DIR@/isograd")
__file__ = f"{__path__[0]}/__init__.py"
with open(__file__) as _source:
    exec(compile(_source.read(), __file__, "exec"))
cmake_prefix_path = "@PROJECT_BINARY_DIR@/lib/cmake"
]] @ONLY)
set(metadata ${site}/isograd-${PROJECT_VERSION}.dist-info)
file(CONFIGURE OUTPUT ${metadata}/METADATA
  CONTENT "Metadata-Version: 2.1\nName: isograd\nVersion: ${PROJECT_VERSION}\n")
file(CONFIGURE OUTPUT ${metadata}/entry_points.txt
  CONTENT "[torch.distributed.backends]\nisograd = isograd._backend:register\n")

if(ISOGRAD_BUILD_TESTS)
  file(GLOB test_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/tests/python/test_*.py)
  foreach(file IN LISTS test_files)
    string(REGEX REPLACE ".*/test_(.*)\\.py$" "Python.\\1" name ${file})
    add_test(NAME ${name} COMMAND ${Python_EXECUTABLE} -m pytest -p no:cacheprovider ${file}
      WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
    # The cost makes CTest start these long entries first, and fill the gaps with short ones.
    # No test needs a plugin, and loading those of other packages takes a second for each entry.
    set_tests_properties(${name} PROPERTIES TIMEOUT 900 COST 100
      ENVIRONMENT PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 ENVIRONMENT_MODIFICATION
      "PYTHONPATH=path_list_prepend:${site};PATH=path_list_prepend:$<TARGET_FILE_DIR:isograd_cli>")
  endforeach()
endif()

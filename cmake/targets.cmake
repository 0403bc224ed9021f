# Settings that all of the project's targets share.

# Applies the project's compiler options. They are the same everywhere, or the precompiled header
# would be refused.
function(isograd_target target)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF DEFINE_SYMBOL "")
  # Fused multiply-adds would round differently from LibTorch's own sums.
  target_compile_options(${target} PRIVATE
    -fPIC -ffp-contract=off -Wall -Wextra -Wno-missing-field-initializers -Winvalid-pch)
  target_link_libraries(${target} PRIVATE Threads::Threads)
  if(ISOGRAD_WARNINGS_AS_ERRORS)
    target_compile_options(${target} PRIVATE -Werror)
  endif()
  if(ISOGRAD_SANITIZE)
    # The vptr check needs type information that LibTorch does not export.
    target_compile_options(${target} PRIVATE -fsanitize=address,undefined -fno-sanitize=vptr
      -fno-sanitize-recover=all -fno-omit-frame-pointer)
    # The instrumentation makes GCC give this warning falsely, as in <regex>.
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
    target_link_options(${target} PUBLIC -fsanitize=address,undefined)
  endif()
endfunction()

# Compiles the target's sources of each folder as one unit. Every unit instantiates LibTorch's
# templates again, which takes longer than the code of most files.
function(isograd_unite target)
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_MODE GROUP UNITY_BUILD_RELOCATABLE ON)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    # GCC takes an included source for a header.
    set_target_properties(${target} PROPERTIES
      UNITY_BUILD_CODE_BEFORE_INCLUDE "#pragma GCC diagnostic ignored \"-Wsubobject-linkage\"")
  endif()
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    string(MAKE_C_IDENTIFIER "${folder}" group)
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# As isograd_target, for a target that includes LibTorch: adds the precompiled header, and unites
# the sources once subfolders have added theirs.
function(isograd_torch_target target)
  isograd_target(${target})
  target_precompile_headers(${target} REUSE_FROM isograd_precompiled)
  if(CMAKE_UNITY_BUILD OR NOT DEFINED CMAKE_UNITY_BUILD)
    cmake_language(EVAL CODE "cmake_language(DEFER CALL isograd_unite ${target})")
  endif()
endfunction()

file(CONFIGURE OUTPUT precompiled.cpp CONTENT "")
add_library(isograd_precompiled OBJECT ${PROJECT_BINARY_DIR}/precompiled.cpp)
isograd_target(isograd_precompiled)
target_link_libraries(isograd_precompiled PRIVATE isograd::torch)
target_precompile_headers(isograd_precompiled PRIVATE <torch/torch.h>)

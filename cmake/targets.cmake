# Settings that all of the project's targets share.

# Applies the project's compiler options. Targets that share a precompiled header must have the
# same ones, or the compiler would refuse it.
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
#
# Before version 4, CMake's own unity files name their sources by absolute paths, so ccache could
# not share their objects between checkouts.
function(isograd_unite target)
  get_target_property(sources ${target} SOURCES)
  set(compiled "")
  set(groups "")
  foreach(source IN LISTS sources)
    set(is_apart TRUE)
    if(source MATCHES "\\.cpp$")
      get_source_file_property(options "${source}" COMPILE_OPTIONS)
      get_source_file_property(definitions "${source}" COMPILE_DEFINITIONS)
      get_source_file_property(is_apart "${source}" SKIP_UNITY_BUILD_INCLUSION)
    endif()
    if(is_apart OR options OR definitions)
      list(APPEND compiled "${source}")
      continue()
    endif()
    cmake_path(ABSOLUTE_PATH source NORMALIZE)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    string(MAKE_C_IDENTIFIER "${folder}" group)
    list(APPEND groups ${group})
    list(APPEND members_of_${group} "${source}")
  endforeach()

  list(REMOVE_DUPLICATES groups)
  foreach(group IN LISTS groups)
    list(LENGTH members_of_${group} count)
    if(count EQUAL 1)
      list(APPEND compiled "${members_of_${group}}")
      continue()
    endif()
    set(text "")
    if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
      # GCC takes an included source for a header.
      set(text "#pragma GCC diagnostic ignored \"-Wsubobject-linkage\"\n")
    endif()
    foreach(source IN LISTS members_of_${group})
      cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
      string(APPEND text "#include \"${source}\"\n")
    endforeach()
    set(unit ${CMAKE_CURRENT_BINARY_DIR}/${target}.unity/${group}.cpp)
    file(CONFIGURE OUTPUT ${unit} CONTENT "@text@" @ONLY)
    set_source_files_properties(${unit} PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_SOURCE_DIR})
    list(APPEND compiled ${unit})
  endforeach()
  set_target_properties(${target} PROPERTIES SOURCES "${compiled}" UNITY_BUILD OFF)
endfunction()

# Defines the target `name`, which precompiles LibTorch's header with the current folder's options.
function(isograd_precompiled_header name)
  file(CONFIGURE OUTPUT precompiled.cpp CONTENT "")
  add_library(${name} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/precompiled.cpp)
  isograd_target(${name})
  target_link_libraries(${name} PRIVATE isograd::torch)
  target_precompile_headers(${name} PRIVATE <torch/torch.h>)
endfunction()

# The precompiled header of the current folder and its subfolders. tests/ sets one of its own.
set(isograd_header_to_reuse isograd_precompiled)
isograd_precompiled_header(isograd_precompiled)

# As isograd_target, for a target that includes LibTorch: adds the precompiled header, and unites
# the sources once subfolders have added theirs.
function(isograd_torch_target target)
  isograd_target(${target})
  target_precompile_headers(${target} REUSE_FROM ${isograd_header_to_reuse})
  if(CMAKE_UNITY_BUILD OR NOT DEFINED CMAKE_UNITY_BUILD)
    cmake_language(EVAL CODE "cmake_language(DEFER CALL isograd_unite ${target})")
  endif()
endfunction()

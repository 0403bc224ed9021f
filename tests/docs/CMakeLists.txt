# Compiles each block of C++ in the manual as a member function of the context.

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/README.md ${PROJECT_SOURCE_DIR}/docs/*.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})

set(source "#include \"docs/context.h\"\n")
set(count 0)
foreach(page IN LISTS pages)
  file(READ ${page} rest)
  get_filename_component(title ${page} NAME_WE)
  string(MAKE_C_IDENTIFIER ${title} title)
  while(rest MATCHES "```cpp\n((#include[^\n]*\n)*)([^`]*)```(.*)")
    set(includes "${CMAKE_MATCH_1}")
    set(body "${CMAKE_MATCH_3}")
    set(rest "${CMAKE_MATCH_4}")
    math(EXPR count "${count} + 1")
    if(MPI_FOUND OR NOT includes MATCHES "mpi")
      string(APPEND source
        "${includes}struct ${title}_${count} : Context {\nvoid run() {\n${body}}\n};\n")
    endif()
  endwhile()
endforeach()
if(count EQUAL 0)
  message(FATAL_ERROR "Found no C++ in the manual.")
endif()
file(CONFIGURE OUTPUT snippets.cpp CONTENT "@source@" @ONLY)

# The header is a source too, which gives it a compile command for clang-tidy.
set_source_files_properties(context.h PROPERTIES LANGUAGE CXX)
add_library(docs_context OBJECT EXCLUDE_FROM_ALL context.h)
target_link_libraries(docs_context PRIVATE isograd::isograd)

add_library(docs_snippets OBJECT ${CMAKE_CURRENT_BINARY_DIR}/snippets.cpp)
isograd_torch_target(docs_snippets)
target_include_directories(docs_snippets PRIVATE ..)
target_compile_options(docs_snippets PRIVATE -Wno-unused)
target_link_libraries(docs_snippets PRIVATE isograd::isograd $<$<BOOL:${MPI_FOUND}>:MPI::MPI_CXX>)

# The parts that do not include LibTorch are compiled without its header.
add_library(isograd_plain OBJECT
  base/cores.cpp
  base/descriptor.cpp
  base/network.cpp
  base/text.cpp)
isograd_target(isograd_plain)
target_include_directories(isograd_plain PRIVATE . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(isograd_plain PRIVATE isograd_asio isograd_json)

add_library(isograd SHARED
  $<TARGET_OBJECTS:isograd_plain>
  job/store.cpp)
add_library(isograd::isograd ALIAS isograd)
isograd_torch_target(isograd)
target_include_directories(isograd
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE .)
target_link_libraries(isograd PUBLIC isograd::torch PRIVATE $<BUILD_INTERFACE:isograd_xxhash>)

# For the command, the bindings and the tests, which may include the headers in this folder.
add_library(isograd_internal INTERFACE)
target_include_directories(isograd_internal INTERFACE .)
target_link_libraries(isograd_internal INTERFACE isograd)

add_subdirectory(cli)

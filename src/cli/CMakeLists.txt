# Starting and watching processes needs no LibTorch, so it is compiled without its header.
add_library(isograd_launcher STATIC
  guardian.cpp
  labels.cpp
  output_forwarder.cpp
  output_queue.cpp
  process_tree.cpp
  program.cpp
  rank_table.cpp
  signals.cpp
  spawn.cpp
  supervisor.cpp)
isograd_target(isograd_launcher)
target_link_libraries(isograd_launcher PUBLIC isograd_internal)

add_library(isograd_doctor OBJECT doctor.cpp)
isograd_torch_target(isograd_doctor)
target_link_libraries(isograd_doctor PRIVATE isograd_internal)

add_executable(isograd_cli main.cpp run.cpp)
set_target_properties(isograd_cli PROPERTIES OUTPUT_NAME isograd)
isograd_target(isograd_cli)
target_link_libraries(isograd_cli PRIVATE isograd_doctor isograd_launcher isograd_cli11)
set_source_files_properties(main.cpp PROPERTIES
  COMPILE_DEFINITIONS ISOGRAD_VERSION="${PROJECT_VERSION}")

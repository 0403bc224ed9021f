foreach(example quickstart parameter_server)
  add_executable(${example} ${example}.cpp)
  isograd_torch_target(${example})
  target_link_libraries(${example} PRIVATE isograd::isograd)
endforeach()

add_subdirectory(gpt)

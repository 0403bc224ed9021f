add_executable(quickstart quickstart.cpp)
isograd_torch_target(quickstart)
target_link_libraries(quickstart PRIVATE isograd::isograd)

add_subdirectory(gpt)

isograd_test(cli labels_test.cpp output_test.cpp shell.cpp start_test.cpp stop_test.cpp)
target_link_libraries(test_cli PRIVATE isograd_launcher)
add_dependencies(test_cli isograd_cli)


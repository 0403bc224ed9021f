isograd_test(trace trace_test.cpp)
target_link_libraries(test_trace PRIVATE isograd_json)

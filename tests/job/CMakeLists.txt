isograd_test(job monitor_test.cpp pure_test.cpp start_test.cpp)

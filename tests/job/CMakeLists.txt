isograd_test(job liveness_test.cpp monitor_test.cpp pure_test.cpp start_test.cpp)

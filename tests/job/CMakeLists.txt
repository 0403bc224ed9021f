isograd_test(job pure_test.cpp start_test.cpp)

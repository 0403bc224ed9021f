isograd_test(comm conformance_test.cpp)

isograd_test(verify verify_test.cpp)

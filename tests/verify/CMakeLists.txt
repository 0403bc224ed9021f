isograd_test(verify layouts_test.cpp verify_test.cpp)

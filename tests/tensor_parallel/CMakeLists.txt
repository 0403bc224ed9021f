isograd_test(tensor_parallel modules_test.cpp)

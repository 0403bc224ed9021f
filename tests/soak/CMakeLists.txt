isograd_test(soak soak_test.cpp training.cpp)

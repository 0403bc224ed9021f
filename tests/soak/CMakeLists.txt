isograd_test(soak saves_test.cpp soak_test.cpp training.cpp)

isograd_test(gradients plan_test.cpp)

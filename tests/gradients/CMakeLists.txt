isograd_test(gradients plan_test.cpp planner_test.cpp step_test.cpp)

isograd_test(job cgroup_test.cpp liveness_test.cpp monitor_test.cpp names_test.cpp pure_test.cpp
  start_test.cpp)

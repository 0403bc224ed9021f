isograd_test(data_parallel
  batch_norm_test.cpp changes_test.cpp checks_test.cpp faults_test.cpp hosts_test.cpp
  layouts_test.cpp long_runs_test.cpp parity_test.cpp rebind_test.cpp routes_test.cpp twins.cpp
  weighting_test.cpp)

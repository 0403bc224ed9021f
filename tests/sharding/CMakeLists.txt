isograd_test(sharding
  checks_test.cpp partitioner_test.cpp gradients_test.cpp hosts_test.cpp optimizer_test.cpp
  layout_test.cpp parameters_test.cpp coalesced_test.cpp precision_test.cpp
  clipping_test.cpp pool_test.cpp twins.cpp)

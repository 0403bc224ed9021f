isograd_test(sharding
  dealer_test.cpp gradients_test.cpp optimizer_test.cpp parameters_test.cpp portions_test.cpp twins.cpp)

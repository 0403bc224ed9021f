isograd_test(comm
  agreement_test.cpp arena_test.cpp arguments_test.cpp conformance_test.cpp fault_test.cpp
  heap_test.cpp)
# Apart, because these compute in the test's own process, which must not fork afterwards.
isograd_test(kernels kernels_test.cpp)

isograd_test(comm conformance_test.cpp fault_test.cpp)
# Apart, because these compute in the test's own process, which must not fork afterwards.
isograd_test(kernels kernels_test.cpp)

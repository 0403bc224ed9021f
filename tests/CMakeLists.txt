include(GoogleTest)

add_library(isograd_test_support STATIC support/ranks.cpp)
isograd_torch_target(isograd_test_support)
target_include_directories(isograd_test_support PUBLIC .)
target_link_libraries(isograd_test_support PUBLIC isograd_internal GTest::gmock)

# Defines the test program test_<name>, whose cases CTest runs one by one.
function(isograd_test name)
  add_executable(test_${name} ${ARGN})
  isograd_torch_target(test_${name})
  target_link_libraries(test_${name} PRIVATE isograd_test_support GTest::gtest_main)
  gtest_discover_tests(test_${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 300)
endfunction()

add_subdirectory(base)
add_subdirectory(job)
add_subdirectory(comm)
add_subdirectory(gradients)
add_subdirectory(data_parallel)
add_subdirectory(cli)
add_subdirectory(examples)
add_subdirectory(package)

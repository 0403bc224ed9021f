include(GoogleTest)

add_library(isograd_test_support STATIC
  support/checkpoint.cpp support/hosts.cpp support/ranks.cpp support/warnings.cpp)
isograd_torch_target(isograd_test_support)
target_include_directories(isograd_test_support PUBLIC .)
target_link_libraries(isograd_test_support PUBLIC isograd_internal GTest::gmock)

# Defines the test program test_<name>, whose cases CTest runs one by one, with any PREFIX.
function(isograd_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" PREFIX "")
  add_executable(test_${name} ${test_UNPARSED_ARGUMENTS})
  isograd_torch_target(test_${name})
  target_link_libraries(test_${name} PRIVATE isograd_test_support GTest::gtest_main)
  gtest_discover_tests(test_${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    TEST_PREFIX "${test_PREFIX}" PROPERTIES TIMEOUT 300)
endfunction()

add_subdirectory(base)
add_subdirectory(job)
add_subdirectory(comm)
add_subdirectory(gradients)
add_subdirectory(data_parallel)
add_subdirectory(sharding)
add_subdirectory(pipeline)
add_subdirectory(rpc)
add_subdirectory(dist_autograd)
add_subdirectory(checkpoint)
add_subdirectory(soak)
add_subdirectory(device)
add_subdirectory(cli)
add_subdirectory(launchers)
add_subdirectory(examples)
add_subdirectory(package)

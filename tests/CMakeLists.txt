include(GoogleTest)

# Defines the test program test_<name>, whose cases CTest runs one by one.
function(isograd_test name)
  add_executable(test_${name} ${ARGN})
  isograd_torch_target(test_${name})
  target_include_directories(test_${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(test_${name} PRIVATE isograd_internal GTest::gmock GTest::gtest_main)
  gtest_discover_tests(test_${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES TIMEOUT 300)
endfunction()

add_subdirectory(cli)

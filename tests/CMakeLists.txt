include(CheckLinkerFlag)
include(GoogleTest)

# Optimising the tests would take far longer than it saves: they spend their time in the library
# and in LibTorch. A precompiled header fits only one optimisation level, so they have their own.
add_compile_options(-O0)
set(isograd_header_to_reuse isograd_test_precompiled)
isograd_precompiled_header(isograd_test_precompiled)

check_linker_flag(CXX -fuse-ld=lld ISOGRAD_HAS_LLD)
if(ISOGRAD_HAS_LLD)
  add_link_options(-fuse-ld=lld)
endif()

add_library(isograd_test_support STATIC
  support/checkpoint.cpp support/hosts.cpp support/port.cpp support/ranks.cpp support/warnings.cpp)
isograd_torch_target(isograd_test_support)
target_include_directories(isograd_test_support PUBLIC .)
target_link_libraries(isograd_test_support PUBLIC isograd_internal GTest::gmock)

# Defines the test program test_<name>, whose cases CTest runs one by one, with any PREFIX.
# With AS_ONE, the whole program is a single CTest entry of that name.
function(isograd_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "PREFIX;AS_ONE" "")
  add_executable(test_${name} ${test_UNPARSED_ARGUMENTS})
  isograd_torch_target(test_${name})
  target_link_libraries(test_${name} PRIVATE isograd_test_support GTest::gtest_main)
  if(test_AS_ONE)
    add_test(NAME ${test_PREFIX}${test_AS_ONE} COMMAND test_${name})
    set_tests_properties(${test_PREFIX}${test_AS_ONE} PROPERTIES TIMEOUT 1800
      SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests.\n(.  SKIPPED [^\n]*\n)+$")
  else()
    gtest_discover_tests(test_${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
      TEST_PREFIX "${test_PREFIX}" PROPERTIES TIMEOUT 300)
  endif()
endfunction()

add_subdirectory(base)
add_subdirectory(compat)
add_subdirectory(job)
add_subdirectory(comm)
add_subdirectory(gradients)
add_subdirectory(data_parallel)
add_subdirectory(sharding)
add_subdirectory(tensor_parallel)
add_subdirectory(pipeline)
add_subdirectory(rpc)
add_subdirectory(dist_autograd)
add_subdirectory(checkpoint)
add_subdirectory(verify)
add_subdirectory(elastic)
add_subdirectory(trace)
add_subdirectory(soak)
add_subdirectory(device)
add_subdirectory(cli)
add_subdirectory(launchers)
add_subdirectory(examples)
add_subdirectory(docs)
add_subdirectory(package)
add_subdirectory(release)

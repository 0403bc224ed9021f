# The consumer gets this build's compiler, and its cache if it has one.
file(CONFIGURE OUTPUT compiler.cmake CONTENT [[
set(CMAKE_CXX_COMPILER "@CMAKE_CXX_COMPILER@" CACHE FILEPATH "")
set(CMAKE_CXX_COMPILER_LAUNCHER "@CMAKE_CXX_COMPILER_LAUNCHER@" CACHE STRING "")
]] @ONLY)

# Runs check.cmake, with any further definitions.
function(isograd_package_test name)
  add_test(NAME Package.${name}
    COMMAND ${CMAKE_COMMAND} ${ARGN}
      -DBUILD=${PROJECT_BINARY_DIR}
      -DCONFIG=$<CONFIG>
      -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/${name}
      -DGENERATOR=${CMAKE_GENERATOR}
      -DSETTINGS=${CMAKE_CURRENT_BINARY_DIR}/compiler.cmake
      -P ${CMAKE_CURRENT_SOURCE_DIR}/check.cmake)
  set_tests_properties(Package.${name} PROPERTIES TIMEOUT 600 COST 100)
endfunction()

isograd_package_test(InstallsAndServesAConsumer -DINSTALL=ON -DBINDIR=${CMAKE_INSTALL_BINDIR})
isograd_package_test(TheBuildTreeServesAConsumer -DLAUNCHER=$<TARGET_FILE:isograd_cli>)

# Never built. It gives the consumer's source a compile command, for editors and clang-tidy.
add_library(package_consumer OBJECT EXCLUDE_FROM_ALL consumer/main.cpp)
target_link_libraries(package_consumer PRIVATE isograd::isograd)

add_test(NAME Package.InstallsAndServesAConsumer
  COMMAND ${CMAKE_COMMAND}
    -DBUILD=${PROJECT_BINARY_DIR}
    -DCONFIG=$<CONFIG>
    -DSCRATCH=${CMAKE_CURRENT_BINARY_DIR}/scratch
    -DBINDIR=${CMAKE_INSTALL_BINDIR}
    -DGENERATOR=${CMAKE_GENERATOR}
    -DCOMPILER=${CMAKE_CXX_COMPILER}
    -P ${CMAKE_CURRENT_SOURCE_DIR}/check.cmake)
set_tests_properties(Package.InstallsAndServesAConsumer PROPERTIES TIMEOUT 600)

# Never built. It gives the consumer's source a compile command, for editors and clang-tidy.
add_library(package_consumer OBJECT EXCLUDE_FROM_ALL consumer/main.cpp)
target_link_libraries(package_consumer PRIVATE isograd::isograd)

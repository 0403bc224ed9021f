if(NOT ISOGRAD_BUILD_EXAMPLES)
  return()
endif()

isograd_test(examples gpt_parts_test.cpp programs_test.cpp)
target_link_libraries(test_examples PRIVATE gpt_plain gpt_torch)
add_dependencies(test_examples gpt isograd_cli quickstart)
set_source_files_properties(programs_test.cpp PROPERTIES COMPILE_DEFINITIONS
  "PROGRAM_FOLDER=\"$<TARGET_FILE_DIR:gpt>\";SOURCE_FOLDER=\"${PROJECT_SOURCE_DIR}\"")

isograd_test(checkpoint
  damage_test.cpp durability_test.cpp fixture_test.cpp resume_test.cpp trainer.cpp)
target_link_libraries(test_checkpoint PRIVATE isograd_json)
set_source_files_properties(trainer.cpp PROPERTIES
  COMPILE_DEFINITIONS ISOGRAD_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

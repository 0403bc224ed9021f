add_library(checkpoint_trainer OBJECT trainer.cpp)
isograd_torch_target(checkpoint_trainer)
target_link_libraries(checkpoint_trainer PUBLIC isograd_test_support)
set_source_files_properties(trainer.cpp PROPERTIES
  COMPILE_DEFINITIONS ISOGRAD_FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")

isograd_test(checkpoint
  background_test.cpp damage_test.cpp durability_test.cpp fixture_test.cpp model_folder_test.cpp
  resume_test.cpp slices_test.cpp weights_test.cpp)
target_link_libraries(test_checkpoint PRIVATE checkpoint_trainer isograd_json)

# For the Python tests.
add_executable(resave_fixture resave_fixture.cpp)
isograd_torch_target(resave_fixture)
target_link_libraries(resave_fixture PRIVATE checkpoint_trainer)

add_library(pipeline_twins OBJECT twins.cpp)
isograd_torch_target(pipeline_twins)
target_link_libraries(pipeline_twins PUBLIC isograd_test_support)

isograd_test(pipeline pipeline_test.cpp schedule_test.cpp)
target_link_libraries(test_pipeline PRIVATE pipeline_twins)

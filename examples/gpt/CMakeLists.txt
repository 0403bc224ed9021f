# The parts that do not include LibTorch are compiled without its header.
add_library(gpt_plain OBJECT options.cpp printable.cpp progress.cpp text.cpp)
isograd_target(gpt_plain)
target_include_directories(gpt_plain INTERFACE .)
target_link_libraries(gpt_plain PRIVATE isograd_cli11)
set_source_files_properties(text.cpp PROPERTIES
  COMPILE_DEFINITIONS "GPT_REPOSITORY=\"${PROJECT_SOURCE_DIR}\"")

add_library(gpt_torch OBJECT batches.cpp comparison.cpp layers.cpp model.cpp)
isograd_torch_target(gpt_torch)
target_link_libraries(gpt_torch PUBLIC isograd::isograd)

add_executable(gpt elastic.cpp main.cpp trainer.cpp)
isograd_torch_target(gpt)
target_link_libraries(gpt PRIVATE gpt_plain gpt_torch isograd::isograd)

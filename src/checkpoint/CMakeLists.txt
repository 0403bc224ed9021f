target_sources(isograd PRIVATE
  catalog.cpp
  checkpoint.cpp
  elements.cpp
  export.cpp
  files.cpp
  folder.cpp
  save_plan.cpp
  json.cpp
  load.cpp
  lock.cpp
  ranks.cpp
  manifest.cpp
  part.cpp
  paths.cpp
  rank_state.cpp
  reader.cpp
  rescue.cpp
  safetensors.cpp
  safetensors_index.cpp
  safetensors_reader.cpp
  save.cpp
  training_state.cpp
  values.cpp)
target_link_libraries(isograd PRIVATE $<BUILD_INTERFACE:isograd_json>)

target_sources(isograd PRIVATE
  catalog.cpp
  checkpoint.cpp
  elements.cpp
  export.cpp
  files.cpp
  folder.cpp
  inventory.cpp
  json.cpp
  load.cpp
  lock.cpp
  lockstep.cpp
  manifest.cpp
  part.cpp
  rank_state.cpp
  reader.cpp
  safetensors.cpp
  save.cpp
  subject.cpp
  values.cpp)
target_link_libraries(isograd PRIVATE $<BUILD_INTERFACE:isograd_json>)

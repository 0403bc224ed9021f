target_sources(isograd PRIVATE
  catalog.cpp
  elements.cpp
  files.cpp
  folder.cpp
  json.cpp
  lock.cpp
  lockstep.cpp
  manifest.cpp
  part.cpp
  reader.cpp
  safetensors.cpp
  values.cpp)
target_link_libraries(isograd PRIVATE $<BUILD_INTERFACE:isograd_json>)

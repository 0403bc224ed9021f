target_sources(isograd PRIVATE
  accumulation.cpp
  backward.cpp
  contexts.cpp
  optimizer.cpp
  pass.cpp
  record.cpp)

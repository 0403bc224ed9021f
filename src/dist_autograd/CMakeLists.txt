target_sources(isograd PRIVATE
  accumulation.cpp
  backward.cpp
  contexts.cpp
  optimizer.cpp
  pass.cpp
  recipe.cpp
  record.cpp)

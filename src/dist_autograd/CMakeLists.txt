target_sources(isograd PRIVATE
  accumulation.cpp
  backward.cpp
  contexts.cpp
  distributed_pass.cpp
  local_context.cpp
  optimizer.cpp
  optimizer_spec.cpp)

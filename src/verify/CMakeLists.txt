target_sources(isograd PRIVATE
  comparison.cpp
  diagnosis.cpp
  frontend.cpp
  measures.cpp
  pieces.cpp
  reference.cpp
  report.cpp
  step_model.cpp
  verify.cpp)

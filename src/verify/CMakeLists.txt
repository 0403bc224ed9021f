target_sources(isograd PRIVATE
  diagnosis.cpp
  frontend.cpp
  measures.cpp
  reference.cpp
  report.cpp
  verify.cpp)

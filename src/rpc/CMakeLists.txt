target_sources(isograd PRIVATE
  agent.cpp
  calls.cpp
  frame.cpp
  functions.cpp
  inlet.cpp
  message.cpp
  outlet.cpp
  pool.cpp
  proof.cpp
  quiet.cpp
  references.cpp
  rpc.cpp
  start.cpp
  switchboard.cpp
  tensors.cpp
  values.cpp)
target_link_libraries(isograd PRIVATE
  $<BUILD_INTERFACE:isograd_asio> $<BUILD_INTERFACE:OpenSSL::Crypto>)

target_sources(isograd PRIVATE
  agent.cpp
  connection_manager.cpp
  frame.cpp
  frame_receiver.cpp
  frame_sender.cpp
  functions.cpp
  handshake.cpp
  message.cpp
  pending_calls.cpp
  references.cpp
  rpc.cpp
  start.cpp
  tensors.cpp
  termination_detector.cpp
  thread_pool.cpp
  values.cpp)
target_link_libraries(isograd PRIVATE
  $<BUILD_INTERFACE:isograd_asio> $<BUILD_INTERFACE:OpenSSL::Crypto>)

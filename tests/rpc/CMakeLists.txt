add_library(rpc_workers STATIC workers.cpp)
isograd_torch_target(rpc_workers)
target_link_libraries(rpc_workers PUBLIC isograd_test_support)

isograd_test(rpc calls_test.cpp connection_manager_test.cpp message_test.cpp
  references_test.cpp start_test.cpp)
target_link_libraries(test_rpc PRIVATE rpc_workers)

# The Python tests call it.
add_executable(rpc_peer peer.cpp)
isograd_torch_target(rpc_peer)
target_link_libraries(rpc_peer PRIVATE isograd::isograd)

# Each test fails if LibTorch changes a behaviour that src/compat relies on. accelerator_test.cpp
# needs a device, so it is a part of the programs in tests/device.
isograd_test(compat
  autocast_test.cpp
  autograd_graph_test.cpp
  autograd_test.cpp
  cpu_allocator_test.cpp
  generator_test.cpp
  generic_containers_test.cpp
  gloo_declarations_test.cpp
  gradient_hooks_test.cpp
  graph_observer_test.cpp
  leaf_dtype_test.cpp
  module_test.cpp
  placeholder_test.cpp
  profiler_test.cpp
  storage_test.cpp
  tensor_bytes_test.cpp
  tensor_test.cpp
  thread_state_test.cpp
  transforms_test.cpp)
target_link_libraries(test_compat PRIVATE isograd_gloo_headers)

isograd_test(tensors tensors_test.cpp)

add_library(device_tests OBJECT
  ../compat/accelerator_test.cpp chain.cpp combination_test.cpp drift_test.cpp elastic_test.cpp
  group_test.cpp layouts_test.cpp order_test.cpp pipeline_test.cpp races_test.cpp rig.cpp rpc_test.cpp
  safeguards.cpp sharding_test.cpp training_test.cpp trial.cpp verify_test.cpp word_model.cpp)
isograd_torch_target(device_tests)
target_link_libraries(device_tests PUBLIC rpc_workers ${CMAKE_DL_LIBS})

# A process has one accelerator, so each device has a program of its own.
isograd_test(simulated PREFIX Simulated.
  simulated/cost_test.cpp simulated/kernels.cpp simulated/launch_test.cpp simulated/memory.cpp
  simulated/process_group.cpp simulated/rig.cpp simulated/rules_test.cpp simulated/runtime.cpp
  simulated/scheduler.cpp)
target_link_libraries(test_simulated PRIVATE device_tests pipeline_twins)

if(TARGET isograd_cuda)
  # Without a driver each case would load LibTorch's CUDA libraries only to skip.
  if(NOT EXISTS /dev/nvidiactl AND NOT EXISTS /dev/dxg)
    set(entries AS_ONE All)
  endif()
  isograd_test(cuda PREFIX Cuda. ${entries} cuda_rig.cpp)
  target_link_libraries(test_cuda PRIVATE device_tests pipeline_twins isograd::torch_cuda)
  add_dependencies(test_cuda isograd_cuda)
endif()

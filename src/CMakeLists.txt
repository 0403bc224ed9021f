# The parts that do not include LibTorch are compiled without its header.
add_library(isograd_plain OBJECT
  base/cores.cpp
  base/descriptor.cpp
  base/hash.cpp
  base/hash_avx2.cpp
  base/interrupt.cpp
  base/network.cpp
  base/process.cpp
  base/progress_line.cpp
  base/settings.cpp
  base/stop_request.cpp
  base/text.cpp
  base/unix_socket.cpp
  comm/call_queue.cpp
  comm/completion.cpp
  comm/drain.cpp
  comm/shm/arena.cpp
  comm/shm/file_exchange.cpp
  comm/shm/heap.cpp
  compat/autograd_threads.cpp
  job/deadlock.cpp
  job/job.cpp
  job/links.cpp
  job/messages.cpp
  job/monitor.cpp
  job/placement.cpp
  job/protocol.cpp
  job/protocol_exchange.cpp
  job/protocol_watch.cpp
  job/heartbeat.cpp
  job/status.cpp
  job/wait.cpp
  pipeline/schedule.cpp
  sharding/partitioner.cpp
  trace/meter.cpp
  trace/recorder.cpp
  trace/timeline.cpp)
isograd_target(isograd_plain)
target_include_directories(isograd_plain PRIVATE . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(isograd_plain PRIVATE isograd_asio isograd_json isograd_xxhash)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  set_source_files_properties(base/hash_avx2.cpp PROPERTIES COMPILE_OPTIONS -mavx2)
endif()

add_library(isograd SHARED
  $<TARGET_OBJECTS:isograd_plain>
  comm/agreement.cpp
  comm/broadcast.cpp
  comm/c10d/device_group.cpp
  comm/c10d/device_transport.cpp
  comm/c10d/process_group_factory.cpp
  comm/c10d/gloo.cpp
  comm/c10d/gloo_collectives.cpp
  comm/c10d/gloo_p2p.cpp
  comm/c10d/library.cpp
  comm/c10d/watchdog.cpp
  comm/call_scope.cpp
  comm/call_sequencer.cpp
  comm/communicator.cpp
  comm/p2p.cpp
  comm/device_link.cpp
  comm/device_router.cpp
  comm/grid.cpp
  comm/group.cpp
  comm/init.cpp
  comm/init_over.cpp
  comm/kernels.cpp
  comm/layered.cpp
  comm/p2p_transport.cpp
  comm/operation.cpp
  comm/range_copy.cpp
  comm/coalesced.cpp
  comm/shm/segment.cpp
  comm/shm/all_reduce.cpp
  comm/shm/collectives.cpp
  comm/shm/lockstep.cpp
  comm/shm/piecewise.cpp
  comm/shm/host.cpp
  comm/shm/p2p.cpp
  comm/signature.cpp
  comm/sparse.cpp
  comm/staging.cpp
  comm/non_finite.cpp
  comm/start_job.cpp
  comm/tensor_pool.cpp
  comm/transfer.cpp
  comm/transport.cpp
  comm/transport_selection.cpp
  compat/autograd.cpp
  compat/autograd_graph.cpp
  compat/cpu_allocator.cpp
  compat/gloo_abort.cpp
  compat/gradient_hooks.cpp
  compat/graph_observer.cpp
  compat/placeholder.cpp
  compat/storage.cpp
  data_parallel/batch_norm.cpp
  data_parallel/clip_grad_norm.cpp
  data_parallel/data_parallel.cpp
  data_parallel/modules.cpp
  data_parallel/long_runs.cpp
  data_parallel/sampler.cpp
  data_parallel/sharded_parameters.cpp
  data_parallel/share.cpp
  device/batches.cpp
  device/streams.cpp
  device/tensors.cpp
  gradients/all_reduce.cpp
  gradients/backward.cpp
  gradients/bucket.cpp
  gradients/bucket_scheduler.cpp
  gradients/drift.cpp
  gradients/finite.cpp
  gradients/gradient_accessor.cpp
  gradients/gradient_pool.cpp
  gradients/gradient_store.cpp
  gradients/hybrid.cpp
  gradients/model.cpp
  gradients/param_layout.cpp
  gradients/plan.cpp
  gradients/reduce_scatter.cpp
  gradients/reducer.cpp
  gradients/reducer_setup.cpp
  gradients/replicas.cpp
  gradients/sharded_gradient.cpp
  gradients/step.cpp
  gradients/step_summary.cpp
  gradients/weighting.cpp
  job/program_threads.cpp
  job/rendezvous.cpp
  job/store.cpp
  job/store_file.cpp
  pipeline/call_arguments.cpp
  pipeline/chain.cpp
  pipeline/executor.cpp
  pipeline/gradient_stash.cpp
  pipeline/pipeline.cpp
  pipeline/schedule_runner.cpp
  pipeline/stage_p2p.cpp
  pipeline/stage_parameters.cpp
  pipeline/stage_reducers.cpp
  pipeline/stage_shards.cpp
  pipeline/tied_weights.cpp
  pipeline/topology.cpp
  sharding/aliasing.cpp
  sharding/chunked_updates.cpp
  sharding/clipping.cpp
  sharding/elementwise.cpp
  sharding/exchange_scripts.cpp
  sharding/fields.cpp
  sharding/fused_optimizer.cpp
  sharding/group_tracker.cpp
  sharding/half_updated.cpp
  sharding/local_optimizer.cpp
  sharding/param_shard.cpp
  sharding/sharded_model.cpp
  sharding/sharded_optimizer.cpp
  sharding/sharded_optimizer_impl.cpp
  sharding/sharded_param.cpp
  sharding/torch_optimizer.cpp
  sharding/unit_source.cpp
  sharding/unshard_scope.cpp
  sharding/unsharder.cpp
  sharding/unsharder_exchange.cpp
  sharding/weight_copies.cpp
  sharding/whole_states.cpp
  tensor_parallel/cross_entropy.cpp
  tensor_parallel/modules.cpp
  tensor_parallel/sketch.cpp
  tensor_parallel/split_layer.cpp
  tensor_parallel/split_random.cpp
  tensor_parallel/tensor_group.cpp
  tensor_parallel/weight_check.cpp
  trace/span.cpp
  trace/user_ranges.cpp)
set_source_files_properties(comm/kernels.cpp PROPERTIES COMPILE_OPTIONS -ftree-vectorize)
add_library(isograd::isograd ALIAS isograd)
isograd_torch_target(isograd)
target_include_directories(isograd
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE .)
target_link_libraries(isograd PUBLIC isograd::torch PRIVATE ${CMAKE_DL_LIBS}
  $<BUILD_INTERFACE:isograd_xxhash> $<BUILD_INTERFACE:isograd_gloo_headers>)

# For the command, the bindings and the tests, which may include the headers in this folder.
add_library(isograd_internal INTERFACE)
target_include_directories(isograd_internal INTERFACE .)
target_link_libraries(isograd_internal INTERFACE isograd)

# Never built. It gives the stand-ins for Gloo's headers compile commands, for clang-tidy.
file(GLOB_RECURSE declarations compat/declarations/*.h)
set_source_files_properties(${declarations} PROPERTIES LANGUAGE CXX)
add_library(isograd_gloo_declarations OBJECT EXCLUDE_FROM_ALL ${declarations})
target_include_directories(isograd_gloo_declarations PRIVATE compat/declarations)

if(TARGET isograd_nccl_headers)
  # Loaded at the first CUDA tensor. Its definitions rule out the precompiled header.
  add_library(isograd_cuda MODULE comm/c10d/nccl.cpp)
  isograd_target(isograd_cuda)
  target_link_libraries(isograd_cuda PRIVATE isograd_internal isograd::torch_cuda isograd_nccl_headers)
  if(NOT ISOGRAD_SANITIZE)
    target_link_options(isograd_cuda PRIVATE LINKER:--no-undefined)
  endif()
endif()

add_subdirectory(rpc)
add_subdirectory(dist_autograd)
add_subdirectory(checkpoint)
add_subdirectory(verify)
add_subdirectory(elastic)
add_subdirectory(cli)

#pragma once

#include <ATen/record_function.h>
#include <torch/csrc/profiler/orchestration/observer.h>

namespace isograd {

/// Whether the calling thread's profiler is NVTX or ITT. Both keep their ranges on a stack for each
/// thread, so a range must end on the thread that began it, after all ranges that began later.
inline bool profiler_keeps_a_stack() {
  using Type = torch::profiler::impl::ActiveProfilerType;
  const Type type = torch::profiler::impl::profilerType();
  return type == Type::NVTX || type == Type::ITT;
}

/// Tells the other profilers that `range` may end on another thread, or out of order.
inline void mark_asynchronous(at::RecordFunction& range) {
  range._setAsync();
}

}  // namespace isograd

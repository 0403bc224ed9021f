#pragma once

// The simulated device's caching allocator.

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

namespace isograd::testing::simulated {

c10::Allocator& device_allocator();
/// Keeps the memory from being reused, once it is freed, before `stream` has done its work.
void record_use(const c10::DataPtr& data, c10::StreamId stream);

}  // namespace isograd::testing::simulated

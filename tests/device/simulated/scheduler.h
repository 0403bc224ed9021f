#pragma once

// The simulated device's streams. Each is a thread that runs its queue in order.

#include <c10/core/Stream.h>

#include <cstdint>
#include <functional>

namespace isograd::testing::simulated {

inline const c10::Device kDevice(c10::kPrivateUse1, 0);

/// The end of the work that a stream had at some moment.
struct Point {
  c10::StreamId stream = 0;
  std::uint64_t tasks = 0;
};

c10::StreamId new_stream();
/// The calling thread's current stream.
c10::StreamId& current_stream();

void enqueue(c10::StreamId stream, std::function<void()> kernel);
void enqueue_wait(c10::StreamId stream, Point point);
/// The stream stops here until the host waits for the device and no other stream can go on. So
/// whatever fails to wait for the stream's later work is sure to run before it.
void enqueue_hold(c10::StreamId stream);

Point end_of(c10::StreamId stream);
bool has_passed(Point point);
void host_wait(Point point);
void host_wait_for_all();
/// How often the host has waited for a stream.
int host_waits();

}  // namespace isograd::testing::simulated

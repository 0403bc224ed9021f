#pragma once

#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>
#include <utility>

namespace isograd::python {

/// Runs `action` with the GIL released, whether or not this thread holds it.
void without_gil(c10::function_ref<void()> action);

/// A handle to `object` that releases the GIL while it drops the object. Use it for anything whose
/// destructor waits for a thread, because that thread may need the GIL to drop a tensor.
template <typename T>
std::shared_ptr<T> dropped_without_gil(std::shared_ptr<T> object) {
  T* const pointer = object.get();
  return {pointer,
          [owner = std::move(object)](T*) mutable { without_gil([&] { owner.reset(); }); }};
}

/// Makes `action`, which may need the GIL to run or to be destroyed, safe for a background thread
/// to call once. After `prepare_exit` it is leaked instead: Python ends a thread that asks for the
/// GIL during shutdown, and that aborts the process.
std::function<void()> unless_exiting(std::function<void()> action);

/// Whether `unless_exiting` has begun to skip actions.
bool is_exiting();

/// Ends pending calls, leaves every job, and waits for the actions of `unless_exiting` that are
/// running. Python calls it at exit, with the GIL released.
void prepare_exit();

}  // namespace isograd::python

#pragma once

// Waits that the user can interrupt, which then throw an `Error`.

#include <ATen/core/ivalue.h>

#include <future>

#include "base/deadline.h"
#include "base/interrupt.h"
#include "job/wait.h"
#include "rpc/thread_pool.h"
#include "trace/span.h"

namespace isograd::rpc {

/// Returns whether the result came before the deadline.
template <typename T>
bool await_interruptibly(const std::future<T>& result,
                         const Deadline& deadline = Deadline(Milliseconds::max())) {
  const Span span(Activity::Wait, "wait");
  while (result.wait_for(std::min(Wait::kPoll, deadline.remaining())) !=
         std::future_status::ready) {
    if (deadline.passed()) {
      return false;
    }
    check_interrupt();
  }
  return true;
}

/// The same for one of torch's futures. A pool's task first releases its permit, because another
/// task may have to complete the future.
inline bool await_until(c10::ivalue::Future& future, const Deadline& deadline) {
  if (future.completed()) {
    return true;
  }
  ThreadPool::release_permit();
  const auto done = std::make_shared<std::promise<void>>();
  future.addCallback([done](c10::ivalue::Future& /*unused*/) { done->set_value(); });
  return await_interruptibly(done->get_future(), deadline);
}

}  // namespace isograd::rpc

#pragma once

#include <ATen/ThreadLocalState.h>

#include <future>

namespace isograd {

/// While this lives, the calling thread has the LibTorch settings of a new thread: no grad or
/// inference mode of its own, no dispatch modes and no hooks for saved tensors.
class BlankThreadState {
 private:
  static const at::ThreadLocalState& of_a_new_thread() {
    static const auto* const state =
        std::async(std::launch::async, [] { return new at::ThreadLocalState; }).get();
    return *state;
  }

  at::ThreadLocalStateGuard guard_{of_a_new_thread()};
};

}  // namespace isograd

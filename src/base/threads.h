#pragma once

#include <pthread.h>

#include <thread>
#include <utility>

namespace isograd {

inline constexpr const char* kOwnThreadName = "isograd-worker";

/// Starts a thread of isograd's own, with a name that tells it from the program's threads.
template <typename Action>
std::thread start_thread(Action action) {
  return std::thread([action = std::move(action)]() mutable {
    ::pthread_setname_np(::pthread_self(), kOwnThreadName);
    action();
  });
}

}  // namespace isograd

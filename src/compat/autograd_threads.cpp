#include "compat/autograd_threads.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <string_view>

namespace isograd {
namespace {

std::atomic<std::thread::id> training_thread;

}  // namespace

bool on_autograd_worker() {
  // LibTorch has no call for this, but it names its threads.
  thread_local const bool worker = [] {
    std::array<char, 16> name{};
    ::pthread_getname_np(::pthread_self(), name.data(), name.size());
    return std::string_view(name.data()).starts_with("pt_autograd");
  }();
  return worker;
}

void note_training_thread() {
  training_thread = acting_thread();
}

std::thread::id acting_thread() {
  return on_autograd_worker() ? training_thread.load() : std::this_thread::get_id();
}

}  // namespace isograd

#include "interpreter.h"

#include <Python.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "base/process.h"

namespace isograd::python {
namespace {

// Sequentially consistent: either an action sees `exiting`, or `prepare_exit` sees it running.
std::atomic<bool> exiting{false};
std::atomic<int> running{0};

// A forked child has none of the threads that were counted.
[[maybe_unused]] const int kForkHandler = ::pthread_atfork(nullptr, nullptr, [] { running = 0; });

}  // namespace

void without_gil(c10::function_ref<void()> action) {
  if (Py_IsInitialized() == 0 || PyGILState_Check() == 0) {
    action();
    return;
  }
  const auto restore =
      c10::make_scope_exit([state = PyEval_SaveThread()] { PyEval_RestoreThread(state); });
  action();
}

std::function<void()> unless_exiting(std::function<void()> action) {
  return [held = new std::function<void()>(std::move(action))] {
    ++running;
    const auto leave = c10::make_scope_exit([] { --running; });
    if (!exiting) {
      const std::unique_ptr<std::function<void()>> owned(held);
      (*owned)();
    }
  };
}

bool is_exiting() {
  return exiting;
}

void prepare_exit() {
  AtExit::run_all();
  exiting = true;
  while (running > 0) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace isograd::python

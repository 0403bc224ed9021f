#pragma once

// Only the Python extension can include this, so its canary is a Python test:
// test_a_failure_ends_wait_all_at_once in tests/python/test_rpc.py.

#include <torch/csrc/jit/python/pybind_utils.h>

namespace isograd {

/// The C++ future inside a `torch.futures.Future`. Python cannot complete it with an error:
/// `set_exception` stores the exception as a result. Needs the GIL.
inline c10::intrusive_ptr<c10::ivalue::Future> future_inside(pybind11::handle future) {
  return future.cast<const torch::jit::PythonFutureWrapper&>().fut;
}

}  // namespace isograd

#pragma once

namespace isograd::python {

/// Rethrows the exception being handled in a form that keeps its Python class on the way out of
/// `Tensor.backward()`, which turns every C++ exception that it does not know into a
/// `RuntimeError`. Call it in a `catch` block, on any thread, with or without the GIL.
[[noreturn]] void raise_through_autograd();

}  // namespace isograd::python

#pragma once

namespace isograd::python {

/// From now on, Ctrl-C ends the main thread's waits for other ranks with an `Error`. Needs the GIL.
void heed_interrupts();

/// If such an error is on its way through the calling thread, sets as Python's error what the
/// signal handler raised, and returns true. Needs the GIL.
bool restore_interrupt();

}  // namespace isograd::python

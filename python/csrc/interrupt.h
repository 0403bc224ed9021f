#pragma once

namespace isograd::python {

/// From now on, Ctrl-C ends the main thread's waits for other ranks with an `Error`. Needs the GIL.
void heed_interrupts();

/// If the calling thread's wait was interrupted, makes the signal handler's exception Python's
/// current error, and returns true. Needs the GIL.
bool restore_interrupt();

}  // namespace isograd::python

#pragma once

// Ctrl-C ends a C++ program by itself. An interpreter only notes it, so waits must ask.

namespace isograd {

/// `check` may be called on any thread, and must be quick on those that it does not concern.
void set_interrupt_check(bool (*check)());

/// For a loop that waits, with no lock held. Asks at most every 50 ms on one thread.
[[nodiscard]] bool is_interrupted();
/// Throws an `Error` if it is.
void check_interrupt();

}  // namespace isograd

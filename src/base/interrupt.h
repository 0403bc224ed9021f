#pragma once

// Ctrl-C ends a C++ program by itself. Python only sets a flag, so a loop that waits for other
// ranks has to poll for it.

namespace isograd {

/// Installs the function that says whether the user has interrupted the calling thread. It is
/// called on any thread that waits, and must return quickly on those that cannot be interrupted.
void set_interrupt_check(bool (*check)());

/// Whether the user has interrupted this thread. Call it with no lock held. It runs the check at
/// most every 50 ms on each thread.
[[nodiscard]] bool is_interrupted();
/// Throws an `Error` if `is_interrupted`.
void check_interrupt();
/// How often `is_interrupted` has been true on this thread. It tells an error that the user has
/// caused from one that is worth another try.
[[nodiscard]] int interruptions();

}  // namespace isograd

#pragma once

// A blocked rank is part of a deadlock only if no other thread could still make the missing call.

namespace isograd {

/// Whether the program has a second thread, beside those that its libraries have started. Call it
/// with no lock held.
bool program_has_other_threads();
/// Replaces the search of the process's threads, for a language that knows its own.
void set_thread_check(bool (*check)());

}  // namespace isograd

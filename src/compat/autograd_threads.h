#pragma once

// Autograd runs an accelerator's part of a backward pass on a thread of its own.

#include <thread>

namespace isograd {

/// Whether the calling thread is one of autograd's device threads.
bool on_autograd_worker();

/// Says that the calling thread is the one that will call `backward()`.
void note_training_thread();
/// The thread on whose behalf the calling one works: itself or, for one of autograd's, the thread
/// that last called `note_training_thread`.
std::thread::id acting_thread();

}  // namespace isograd

#pragma once

// Autograd runs an accelerator's part of a backward pass on a thread of its own.

#include <thread>

namespace isograd {

bool on_autograd_worker();

/// Says that the calling thread is the one that will call `backward()`.
void note_training_thread();
/// The thread whose program the calling one runs: itself, unless it is autograd's.
std::thread::id acting_thread();

}  // namespace isograd

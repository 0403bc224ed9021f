#pragma once

// Random numbers under tensor parallelism. Dropout must draw the same ones on all ranks for the
// activations that they share, and different ones for those of which each has its own slice.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <deque>
#include <unordered_map>

namespace isograd {

class Communicator;

/// Collective. Gives all ranks the state of rank 0's generators, for the CPU and for `device`.
void share_random_state(Communicator& comm, c10::Device device);

/// Gives a rank numbers of its own between a column-parallel and a row-parallel layer. They depend
/// only on the shared generator's state, so a recomputed forward pass draws them again. If none is
/// drawn, the shared generator goes on as it does in one process.
class SplitRandom {
 public:
  /// Does nothing if the generator is this rank's own already.
  void begin(c10::Device device, int rank);
  /// Does nothing unless the generator is this rank's own.
  void end();

 private:
  struct Fork {
    at::Tensor shared_state;
    /// Of the generator's state before it has drawn for this rank.
    std::uint64_t own_checksum = 0;
  };

  /// Null unless the generator is this rank's own. Its seed tells, because activation checkpointing
  /// and the program may set its state.
  [[nodiscard]] const Fork* current_fork() const;

  /// The one that was forked last.
  at::Generator generator_;
  /// By this rank's seed. Old ones are kept, as a checkpoint may go back into them.
  std::unordered_map<std::uint64_t, Fork> forks_;
  std::deque<std::uint64_t> seeds_by_age_;
};

}  // namespace isograd

#pragma once

// Random numbers under tensor parallelism. Dropout must draw the same ones on all ranks for the
// activations that they share, and different ones for those of which each has its own slice.

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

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
    at::Generator generator;
    at::Tensor shared_state;
    at::Tensor own_state;
    std::uint64_t own_seed = 0;
  };

  /// The seed tells, because activation checkpointing and the program may set the state.
  [[nodiscard]] bool is_forked() const {
    return fork_ && fork_->generator.current_seed() == fork_->own_seed;
  }

  std::optional<Fork> fork_;
};

}  // namespace isograd

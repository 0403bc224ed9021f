#include "tensor_parallel/split_random.h"

#include <ATen/Context.h>
#include <ATen/ops/rand.h>

#include "comm/communicator.h"
#include "device/random.h"
#include "gradients/replicas.h"

namespace isograd {

void share_random_state(Communicator& comm, c10::Device device) {
  const std::vector<at::Tensor> states = random_state(device);
  comm.run("the sharing of the random generators' state",
           [&](const CallScope& scope) { broadcast_tensors(scope, states, 0); });
  set_random_state(device, states);
}

void SplitRandom::begin(c10::Device device, int rank) {
  if (is_forked()) {
    return;
  }
  at::Generator generator = at::globalContext().defaultGenerator(device);
  const at::Tensor shared = generator.get_state();
  const std::uint64_t seed = checksum(shared) + rank;
  generator.set_current_seed(seed);
  fork_ = Fork{generator, shared, generator.get_state(), seed};
}

void SplitRandom::end() {
  if (is_forked()) {
    at::Generator& generator = fork_->generator;
    const bool has_drawn = checksum(generator.get_state()) != checksum(fork_->own_state);
    generator.set_state(fork_->shared_state);
    if (has_drawn) {
      at::rand({1}, generator, generator.device());  // So that the next fork has another seed.
    }
  }
  fork_.reset();
}

}  // namespace isograd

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

const SplitRandom::Fork* SplitRandom::current_fork() const {
  const auto found = generator_.defined() ? forks_.find(generator_.current_seed()) : forks_.end();
  return found != forks_.end() ? &found->second : nullptr;
}

void SplitRandom::begin(c10::Device device, int rank) {
  constexpr std::size_t kKeptForks = 1024;
  generator_ = at::globalContext().defaultGenerator(device);
  if (current_fork() != nullptr) {
    return;
  }
  const at::Tensor shared = generator_.get_state();
  const std::uint64_t seed = checksum(shared) + rank;
  generator_.set_current_seed(seed);
  if (!forks_.contains(seed)) {
    forks_[seed] = {shared, checksum(generator_.get_state())};
    seeds_by_age_.push_back(seed);
  }
  if (forks_.size() > kKeptForks) {
    forks_.erase(seeds_by_age_.front());
    seeds_by_age_.pop_front();
  }
}

void SplitRandom::end() {
  if (const Fork* fork = current_fork()) {
    const bool has_drawn = checksum(generator_.get_state()) != fork->own_checksum;
    generator_.set_state(fork->shared_state);
    if (has_drawn) {
      at::rand({1}, generator_, generator_.device());  // So that the next fork has another seed.
    }
  }
}

}  // namespace isograd

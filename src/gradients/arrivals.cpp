#include "gradients/arrivals.h"

#include <ATen/ops/tensor.h>

#include <algorithm>

#include "comm/communicator.h"

namespace isograd {

void Arrivals::begin_pass() {
  std::ranges::fill(counts_, 0);
  reached_ = 0;
}

void Arrivals::end_step() {
  begin_pass();
  std::ranges::fill(positions_, 0);
}

bool Arrivals::note(std::size_t parameter) {
  const bool first = counts_[parameter]++ == 0;
  if (first) {
    positions_[parameter] = reached_++;
  }
  return first;
}

void Arrivals::sort(Communicator& comm, std::vector<std::size_t>& parameters) const {
  const at::Tensor latest = at::tensor(positions_);
  comm.run(Operation::all_reduce(latest, ReduceOp::Max), "the ordering of gradients in backward()");
  const auto* position = latest.const_data_ptr<std::int32_t>();
  std::ranges::stable_sort(parameters, {}, [&](std::size_t index) { return position[index]; });
}

}  // namespace isograd

// Times a float32 sum over all ranks. Each case is a size in bytes.

#include <isograd/isograd.h>
#include <torch/torch.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#include "gloo.h"
#include "mpi_job.h"
#include "open_mpi.h"
#include "rounds.h"

namespace bench {
namespace {

/// Checks that `contender` sums `tensor` correctly, and leaves zeros in it: unlike other values,
/// they can be summed again and again without overflow.
void verify(const Contender& contender, const torch::Tensor& tensor, const isograd::Group& world) {
  // Small integers add exactly in any order, and a prime period shows a misplaced chunk.
  const torch::Tensor pattern = (torch::arange(tensor.numel()) % 8191 + 1).to(torch::kFloat);
  tensor.copy_(pattern * (world.rank() + 1));
  contender.call();
  if (!tensor.equal(pattern * (world.size() * (world.size() + 1) / 2))) {
    throw std::runtime_error(c10::str(contender.name, " (", contender.settings, ") summed ",
                                      tensor.nbytes(), " bytes wrongly."));
  }
  tensor.zero_();
}

void run(const isograd::Group& world, const std::vector<std::string>& arguments) {
  const Plan plan(arguments);
  const std::vector<GlooGroup> gloo_groups = make_gloo_groups(world);
  const std::vector<TunedCommunicator> communicators = tuned_communicators();
  print_setup(world);

  for (const std::string& bytes : plan.cases) {
    const std::int64_t elements = std::stoll(bytes) / std::int64_t{sizeof(float)};
    const torch::Tensor ordinary = torch::empty({elements});
    const torch::Tensor shared = world.empty({elements});
    std::vector<torch::Tensor> list{ordinary};

    std::vector<Contender> contenders;
    const auto enter = [&](const torch::Tensor& tensor, const Contender& contender) {
      verify(contender, tensor, world);
      contenders.push_back(contender);
    };
    enter(ordinary, {"isograd", "default", [&] { world.all_reduce(ordinary); }});
    enter(shared, {"isograd buckets", "default", [&] { world.all_reduce(shared); }});
    for (const GlooGroup& gloo : gloo_groups) {
      const auto backend = gloo.group->getBackend(c10::DeviceType::CPU);
      enter(ordinary,
            {"Gloo", gloo.settings, [&list, backend] { backend->allreduce(list)->wait(); }});
    }
    for (const TunedCommunicator& mpi : communicators) {
      enter(ordinary, {"Open MPI", mpi.algorithm, [&] { mpi_sum(ordinary, mpi.handle); }});
    }
    compete(bytes, contenders, plan, world);
  }
}

}  // namespace
}  // namespace bench

int main(int argc, char** argv) {
  return bench::run_under_mpi(argc, argv, bench::run);
}

#include "pipeline/topology.h"

#include <isograd/error.h>

#include <algorithm>
#include <numeric>

#include "base/text.h"
#include "pipeline/schedule.h"

namespace isograd {
namespace {

constexpr int kDefaultChunks = 2;
constexpr int kLargestCount = 1 << 15;

int checked(const char* name, int value) {
  if (value < 1 || value > kLargestCount) {
    throw UsageError(
        text("Pipeline got ", name, "=", value, ", but needs 1 to ", kLargestCount, "."));
  }
  return value;
}

}  // namespace

PipelineTopology::PipelineTopology(std::shared_ptr<Communicator> comm,
                                   const PipelineOptions& options)
    : world(std::move(comm)),
      stages(checked("stages", options.stages.value_or(world->info().size()))),
      chunks(checked("chunks", options.chunks.value_or(options.schedule == Schedule::Interleaved
                                                           ? kDefaultChunks
                                                           : 1))) {
  checked("microbatches", options.microbatches.value_or(1));
  const GroupInfo& info = world->info();
  if (info.size() % stages != 0) {
    throw UsageError(text("A pipeline of ", stages, " stages needs a multiple of ", stages,
                          " ranks, but the group has ", info.size(), "."));
  }
  if (chunks > 1 && options.schedule != Schedule::Interleaved) {
    throw UsageError("Only the interleaved schedule takes several chunks.");
  }
  replicas = info.size() / stages;
  stage = info.rank / replicas;
  replica = info.rank % replicas;
}

std::vector<int> PipelineTopology::assign(std::span<const std::int64_t> weights,
                                          std::vector<int> balance) const {
  if (std::ssize(weights) < virtual_stages()) {
    throw UsageError(text("The pipeline has ", virtual_stages(), " parts, but the model has only ",
                          weights.size(), " layers."));
  }
  if (balance.empty()) {
    balance = balance_by_weight(weights, virtual_stages());
  }
  if (std::ssize(balance) != virtual_stages() || std::ranges::min(balance) < 1 ||
      std::reduce(balance.begin(), balance.end(), std::int64_t{0}) != std::ssize(weights)) {
    throw UsageError(text("balance is ", at::ArrayRef(balance), ", but must be ", virtual_stages(),
                          " positive numbers that add up to the model's ", weights.size(),
                          " layers."));
  }
  std::vector<int> assigned;
  for (int virtual_stage = 0; virtual_stage < virtual_stages(); ++virtual_stage) {
    assigned.insert(assigned.end(), balance[virtual_stage], virtual_stage);
  }
  return assigned;
}

}  // namespace isograd

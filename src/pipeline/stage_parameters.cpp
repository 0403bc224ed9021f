#include "pipeline/stage_parameters.h"

#include <algorithm>
#include <iomanip>
#include <map>
#include <sstream>
#include <string>

#include "base/text.h"
#include "comm/agreement.h"
#include "comm/grid.h"
#include "gradients/param_layout.h"

namespace isograd {
namespace {

constexpr const char* kSetUp = "the construction of the pipeline";

/// Collective. For each tensor of the whole model, by its first name: the virtual stages that use
/// it.
std::map<std::string, std::set<int>> find_users(const std::vector<StageTensor>& tensors,
                                                const PipelineTopology& topology) {
  std::ostringstream own;
  for (const StageTensor& used : tensors) {
    for (const int virtual_stage : used.virtual_stages) {
      own << std::quoted(used.names.front()) << virtual_stage;
    }
  }
  std::map<std::string, std::set<int>> users;
  topology.world->run(kSetUp, [&](const CallScope& scope) {
    for (int stage = 0; stage < topology.stages; ++stage) {
      std::istringstream words(broadcast_text(scope, own.str(), stage * topology.replicas));
      std::string name;
      for (int virtual_stage = 0; words >> std::quoted(name) >> virtual_stage;) {
        users[name].insert(virtual_stage);
      }
    }
  });
  return users;
}

/// Collective. Fails the job unless all replicas of the stage list the same tensors.
void check_same_tensors(const StageDescription& stage) {
  const std::vector<std::string> lines = c10::fmap(stage.tensors, [](const StageTensor& used) {
    return text(used.names.front(), " in part ", *used.virtual_stages.begin());
  });
  stage.replicas->run(kSetUp, [&](const CallScope& scope) {
    require_equal(scope, lines, "Build and split the same model on every rank.");
  });
}

/// Collective, over the tensor-parallel ranks too. A stage without split weights does not know
/// those.
std::shared_ptr<Communicator> everyone_of(const std::shared_ptr<Communicator>& world,
                                          const std::vector<StageTensor>& tensors) {
  std::shared_ptr<Communicator> grid =
      grid_of(*world, tensor_ranks_of(tensors_in(tensors)).get(),
              "The pipeline's group and the tensor-parallel group");
  return grid ? grid : world;
}

/// Orders sets by their users: those with fewer users first, and then those that backward finishes
/// first. Reducers commit in this order, and only the first can launch on a device during backward.
struct CommitsEarlier {
  bool operator()(const std::set<int>& first, const std::set<int>& second) const {
    return first.size() != second.size() ? first.size() < second.size() : first > second;
  }
};

}  // namespace

StageParameters::StageParameters(std::vector<StageTensor> tensors, const PipelineTopology& topology,
                                 Shared shared)
    : description_{.world = topology.world,
                   .everyone = everyone_of(topology.world, tensors),
                   .replicas = topology.world->split(topology.stage, topology.replica),
                   .first_rank = topology.stage * topology.replicas,
                   .tensors = std::move(tensors)} {
  const std::map<std::string, std::set<int>> users_by_name = find_users(all(), topology);
  check_same_tensors(description_);

  std::map<std::string, StageTensor*> local;
  for (StageTensor& used : description_.tensors) {
    local[used.names.front()] = &used;
  }
  // This has the other stages' sets too, with no members, since all ranks take part in each split.
  std::map<std::set<int>, std::vector<StageTensor*>, CommitsEarlier> members_by_users;
  for (const auto& [name, users] : users_by_name) {
    std::vector<StageTensor*>& members = members_by_users[users];
    if (const auto found = local.find(name); found != local.end()) {
      members.push_back(found->second);
    }
  }

  for (const auto& [users, members] : members_by_users) {
    const int first_stage = topology.stage_of(*users.begin());
    TensorSet set{.is_first_user = first_stage == topology.stage};
    if (std::ranges::any_of(users,
                            [&](int user) { return topology.stage_of(user) != first_stage; })) {
      set.tied_comm = topology.world->split(members.empty() ? 0 : 1, set.is_first_user ? 0 : 1);
    }
    for (StageTensor* member : members) {
      member->is_first_user = set.is_first_user;
      member->is_own = set.is_first_user || member->is_buffer || shared == Shared::Replicate;
      set.members.push_back(*member);
    }
    if (!members.empty()) {
      set.virtual_stages = members.front()->virtual_stages;
      sets_.push_back(std::move(set));
    }
  }
}

}  // namespace isograd

#include "pipeline/stage_parameters.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <iomanip>
#include <map>
#include <sstream>

#include "base/text.h"
#include "comm/agreement.h"
#include "gradients/replicas.h"

namespace isograd {
namespace {

constexpr const char* kSetUp = "the construction of the pipeline";
/// Each step compares this many elements of a shared weight, and the next step others.
constexpr std::int64_t kSampleSize = 4096;

class FixedModel final : public Model {
 public:
  void add(const StageTensor& used) {
    (used.is_buffer ? tensors_.buffers : tensors_.parameters).push_back(used.tensor);
    (used.is_buffer ? names_.buffers : names_.parameters).push_back(used.names.front());
  }
  [[nodiscard]] ModelLists<at::Tensor> tensors() const override { return tensors_; }
  [[nodiscard]] ModelLists<std::string> names() const override { return names_; }

 private:
  ModelLists<at::Tensor> tensors_;
  ModelLists<std::string> names_;
};

/// Collective. The parts that use each tensor, by its first name.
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

/// A stage's own tensors come first, and of those the ones that backward finishes first. Only a
/// process's oldest reducer can launch on a device while backward runs.
struct ClosesEarlier {
  bool operator()(const std::set<int>& first, const std::set<int>& second) const {
    return first.size() != second.size() ? first.size() < second.size() : first > second;
  }
};

}  // namespace

StageParameters::StageParameters(std::vector<StageTensor> tensors, const PipelineTopology& topology,
                                 const PipelineOptions& options,
                                 const std::shared_ptr<Communicator>& replicas)
    : tensors_(std::move(tensors)), shared_(options.shared) {
  std::map<std::string, std::set<int>> users = find_users(tensors_, topology);
  std::map<std::string, std::size_t> indices;
  std::vector<std::string> lines;
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    indices[tensors_[index].names.front()] = index;
    lines.push_back(
        text(tensors_[index].names.front(), " in part ", *tensors_[index].virtual_stages.begin()));
  }
  replicas->run(kSetUp, [&](const CallScope& scope) {
    require_equal(scope, lines, "Build and split the same model on every rank.");
  });
  std::map<std::set<int>, std::vector<std::size_t>, ClosesEarlier> sets;
  for (const auto& [name, virtual_stages] : users) {
    std::vector<std::size_t>& members = sets[virtual_stages];
    if (const auto own = indices.find(name); own != indices.end()) {
      members.push_back(own->second);
      tensors_[own->second].is_first_user =
          topology.stage_of(*virtual_stages.begin()) == topology.stage;
    }
  }
  for (const auto& [virtual_stages, members] : sets) {
    form_set(virtual_stages, members, topology, options, replicas);
  }
}

void StageParameters::form_set(const std::set<int>& virtual_stages,
                               const std::vector<std::size_t>& members,
                               const PipelineTopology& topology, const PipelineOptions& options,
                               const std::shared_ptr<Communicator>& replicas) {
  TensorSet set{.members = members};
  const int first_stage = topology.stage_of(*virtual_stages.begin());
  if (std::ranges::any_of(virtual_stages, [&](int virtual_stage) {
        return topology.stage_of(virtual_stage) != first_stage;
      })) {
    set.stages =
        topology.world->split(members.empty() ? 0 : 1, topology.stage == first_stage ? 0 : 1);
  }
  if (members.empty()) {
    return;
  }
  set.virtual_stages = tensors_[members.front()].virtual_stages;
  if (set.stages || topology.replicas > 1) {
    auto model = std::make_unique<FixedModel>();
    for (const std::size_t member : members) {
      model->add(tensors_[member]);
    }
    ReducerOptions driven;
    driven.bucket_bytes = options.bucket_bytes;
    driven.overlap = options.overlap;
    driven.check_drift = options.check_drift;
    driven.check_finite = options.check_finite;
    driven.is_driven = true;
    set.reducer = Reducer::create(
        std::move(model), [parent = set.stages ? set.stages : replicas] { return parent; }, driven);
    set.reducer->set_mean(Mean::None);
    set.reducer->set_sync(false);
    set.reducer->connect();
  }
  sets_.push_back(std::move(set));
}

bool StageParameters::is_own(const StageTensor& used) const {
  return used.is_first_user || used.is_buffer || shared_ == Shared::Replicate;
}

std::string StageParameters::prepare_shared() {
  const c10::NoGradGuard no_grad;
  ++comparisons_;
  std::string problem;
  for (const TensorSet& set : sets_) {
    if (!set.stages) {
      continue;
    }
    if (shared_ == Shared::Replicate) {
      const std::string found = compare_copies(set);
      problem = problem.empty() ? found : problem;
      continue;
    }
    std::vector<at::Tensor> weights;
    for (const std::size_t member : set.members) {
      if (!tensors_[member].is_buffer) {
        weights.push_back(tensors_[member].tensor);
      }
    }
    // Whether a weight is frozen is its owner's to say.
    const at::Tensor trainable = at::empty({std::ssize(weights)}, at::kBool);
    std::ranges::transform(weights, trainable.data_ptr<bool>(), &at::Tensor::requires_grad);
    set.stages->run("the transmission of shared weights", [&](const CallScope& scope) {
      scope.perform(Operation::broadcast(scope.info(), trainable, 0));
      broadcast_tensors(scope, weights, 0);
    });
    for (std::size_t index = 0; index < weights.size(); ++index) {
      weights[index].set_requires_grad(trainable.data_ptr<bool>()[index]);
    }
  }
  return problem;
}

std::string StageParameters::compare_copies(const TensorSet& set) const {
  const auto count = std::ssize(set.members);
  const at::Tensor own = at::empty({count}, at::kLong);
  for (std::int64_t index = 0; index < count; ++index) {
    const StageTensor& used = tensors_[set.members[index]];
    std::uint64_t sum = 0;
    if (!used.is_buffer) {
      const at::Tensor flat = contiguous(alias_of(used.tensor)).view({-1});
      const std::int64_t stride = (flat.numel() / kSampleSize) + 1;
      sum = checksum(flat.slice(0, comparisons_ % stride, flat.numel(), stride)) +
            (used.tensor.requires_grad() ? 1 : 0);
    }
    own.data_ptr<std::int64_t>()[index] = static_cast<std::int64_t>(sum);
  }
  const GroupInfo& info = set.stages->info();
  const at::Tensor all = at::empty({info.size(), count}, at::kLong);
  set.stages->run(Operation::all_gather(info, all, own), "the comparison of shared weights");
  const auto* sums = all.const_data_ptr<std::int64_t>();
  for (std::int64_t index = count; index < all.numel(); ++index) {
    if (sums[index] != sums[index % count]) {
      return text(
          "The copies of the shared weight ", tensors_[set.members[index % count]].names.front(),
          " differ between rank ", info.members[0], " and rank ", info.members[index / count],
          ". Give it the same optimizer settings on every stage, freeze it on all or none, and "
          "clip with the pipeline's clip_grad_norm; or use shared=\"transmit\".");
    }
  }
  return {};
}

void StageParameters::begin_step() {
  set_aside_.clear();
  for (const StageTensor& used : tensors_) {
    const at::Tensor gradient = std::exchange(used.tensor.mutable_grad(), {});
    // One that stayed in its bucket would cost the reducer a new bucket.
    set_aside_.push_back(Bucket::is_view(gradient) ? gradient.clone() : gradient);
  }
  for (TensorSet& set : sets_) {
    set.unfinished = set.virtual_stages;
  }
}

void StageParameters::before_backward(int virtual_stage, bool is_last) {
  for (TensorSet& set : sets_) {
    if (is_last && set.unfinished.erase(virtual_stage) != 0 && set.unfinished.empty() &&
        set.reducer) {
      set.reducer->set_sync(true);
    }
  }
}

void StageParameters::reduce() {
  for (const TensorSet& set : sets_) {
    if (set.reducer) {
      set.reducer->set_sync(false);
      set.reducer->end_step();
    }
  }
}

void StageParameters::end_step(double factor) {
  const c10::NoGradGuard no_grad;
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    at::Tensor& gradient = tensors_[index].tensor.mutable_grad();
    const at::Tensor earlier = std::exchange(set_aside_[index], {});
    if (!is_own(tensors_[index])) {
      gradient.reset();
      continue;
    }
    if (gradient.defined() && factor != 1) {
      gradient.mul_(factor);
    }
    if (!gradient.defined()) {
      gradient = earlier;
    } else if (earlier.defined()) {
      gradient = gradient.is_sparse() ? earlier + gradient : gradient.add_(earlier);
    }
  }
}

void StageParameters::undo_step() {
  for (std::size_t index = 0; index < tensors_.size(); ++index) {
    tensors_[index].tensor.mutable_grad() = std::exchange(set_aside_[index], {});
  }
}

std::vector<at::Tensor> StageParameters::gradients() const {
  std::vector<at::Tensor> gradients;
  for (const StageTensor& used : tensors_) {
    if (used.tensor.grad().defined()) {
      gradients.push_back(used.tensor.grad());
    }
  }
  return gradients;
}

}  // namespace isograd

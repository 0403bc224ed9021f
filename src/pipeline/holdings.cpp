#include "pipeline/holdings.h"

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
  void add(const Holding& holding) {
    (holding.is_buffer ? tensors_.buffers : tensors_.parameters).push_back(holding.tensor);
    (holding.is_buffer ? names_.buffers : names_.parameters).push_back(holding.names.front());
  }
  [[nodiscard]] ModelLists<at::Tensor> tensors() const override { return tensors_; }
  [[nodiscard]] ModelLists<std::string> names() const override { return names_; }

 private:
  ModelLists<at::Tensor> tensors_;
  ModelLists<std::string> names_;
};

/// Collective. The parts that use each tensor, by its first name.
std::map<std::string, std::set<int>> find_users(const std::vector<Holding>& holdings,
                                                const Layout& layout) {
  std::ostringstream own;
  for (const Holding& holding : holdings) {
    for (const int part : holding.parts) {
      own << std::quoted(holding.names.front()) << part;
    }
  }
  std::map<std::string, std::set<int>> users;
  layout.world->run(kSetUp, [&](const CallScope& scope) {
    for (int stage = 0; stage < layout.stages; ++stage) {
      std::istringstream words(broadcast_text(scope, own.str(), stage * layout.replicas));
      std::string name;
      for (int part = 0; words >> std::quoted(name) >> part;) {
        users[name].insert(part);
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

Holdings::Holdings(std::vector<Holding> holdings, const Layout& layout,
                   const PipelineOptions& options, const std::shared_ptr<Communicator>& replicas)
    : holdings_(std::move(holdings)), shared_(options.shared) {
  std::map<std::string, std::set<int>> users = find_users(holdings_, layout);
  std::map<std::string, std::size_t> indices;
  std::vector<std::string> lines;
  for (std::size_t index = 0; index < holdings_.size(); ++index) {
    indices[holdings_[index].names.front()] = index;
    lines.push_back(
        text(holdings_[index].names.front(), " in part ", *holdings_[index].parts.begin()));
  }
  replicas->run(kSetUp, [&](const CallScope& scope) {
    require_equal(scope, lines, "Build and split the same model on every rank.");
  });
  std::map<std::set<int>, std::vector<std::size_t>, ClosesEarlier> leagues;
  for (const auto& [name, parts] : users) {
    std::vector<std::size_t>& members = leagues[parts];
    if (const auto own = indices.find(name); own != indices.end()) {
      members.push_back(own->second);
      holdings_[own->second].is_first_user = layout.stage_of(*parts.begin()) == layout.stage;
    }
  }
  for (const auto& [parts, members] : leagues) {
    form_league(parts, members, layout, options, replicas);
  }
}

void Holdings::form_league(const std::set<int>& parts, const std::vector<std::size_t>& members,
                           const Layout& layout, const PipelineOptions& options,
                           const std::shared_ptr<Communicator>& replicas) {
  League league{.members = members};
  const int first_stage = layout.stage_of(*parts.begin());
  if (std::ranges::any_of(parts, [&](int part) { return layout.stage_of(part) != first_stage; })) {
    league.stages =
        layout.world->split(members.empty() ? 0 : 1, layout.stage == first_stage ? 0 : 1);
  }
  if (members.empty()) {
    return;
  }
  league.parts = holdings_[members.front()].parts;
  if (league.stages || layout.replicas > 1) {
    auto model = std::make_unique<FixedModel>();
    for (const std::size_t member : members) {
      model->add(holdings_[member]);
    }
    ReducerOptions driven;
    driven.bucket_bytes = options.bucket_bytes;
    driven.overlap = options.overlap;
    driven.check_drift = options.check_drift;
    driven.check_finite = options.check_finite;
    driven.is_driven = true;
    league.reducer = Reducer::create(
        std::move(model), [parent = league.stages ? league.stages : replicas] { return parent; },
        driven);
    league.reducer->set_mean(Mean::None);
    league.reducer->set_sync(false);
    league.reducer->connect();
  }
  leagues_.push_back(std::move(league));
}

bool Holdings::is_own(const Holding& holding) const {
  return holding.is_first_user || holding.is_buffer || shared_ == Shared::Replicate;
}

std::string Holdings::prepare_shared() {
  const c10::NoGradGuard no_grad;
  ++comparisons_;
  std::string problem;
  for (const League& league : leagues_) {
    if (!league.stages) {
      continue;
    }
    if (shared_ == Shared::Replicate) {
      const std::string found = compare_copies(league);
      problem = problem.empty() ? found : problem;
      continue;
    }
    std::vector<at::Tensor> weights;
    for (const std::size_t member : league.members) {
      if (!holdings_[member].is_buffer) {
        weights.push_back(holdings_[member].tensor);
      }
    }
    // Whether a weight is frozen is its owner's to say.
    const at::Tensor trainable = at::empty({std::ssize(weights)}, at::kBool);
    std::ranges::transform(weights, trainable.data_ptr<bool>(), &at::Tensor::requires_grad);
    league.stages->run("the transmission of shared weights", [&](const CallScope& scope) {
      scope.perform(Operation::broadcast(scope.info(), trainable, 0));
      broadcast_tensors(scope, weights, 0);
    });
    for (std::size_t index = 0; index < weights.size(); ++index) {
      weights[index].set_requires_grad(trainable.data_ptr<bool>()[index]);
    }
  }
  return problem;
}

std::string Holdings::compare_copies(const League& league) const {
  const auto count = std::ssize(league.members);
  const at::Tensor own = at::empty({count}, at::kLong);
  for (std::int64_t index = 0; index < count; ++index) {
    const Holding& holding = holdings_[league.members[index]];
    std::uint64_t sum = 0;
    if (!holding.is_buffer) {
      const at::Tensor flat = contiguous(alias_of(holding.tensor)).view({-1});
      const std::int64_t stride = (flat.numel() / kSampleSize) + 1;
      sum = checksum(flat.slice(0, comparisons_ % stride, flat.numel(), stride)) +
            (holding.tensor.requires_grad() ? 1 : 0);
    }
    own.data_ptr<std::int64_t>()[index] = static_cast<std::int64_t>(sum);
  }
  const GroupInfo& info = league.stages->info();
  const at::Tensor all = at::empty({info.size(), count}, at::kLong);
  league.stages->run(Operation::all_gather(info, all, own), "the comparison of shared weights");
  const auto* sums = all.const_data_ptr<std::int64_t>();
  for (std::int64_t index = count; index < all.numel(); ++index) {
    if (sums[index] != sums[index % count]) {
      return text(
          "The copies of the shared weight ",
          holdings_[league.members[index % count]].names.front(), " differ between rank ",
          info.members[0], " and rank ", info.members[index / count],
          ". Give it the same optimizer settings on every stage, freeze it on all or none, and "
          "clip with the pipeline's clip_grad_norm; or use shared=\"transmit\".");
    }
  }
  return {};
}

void Holdings::begin_step() {
  set_aside_.clear();
  for (const Holding& holding : holdings_) {
    const at::Tensor gradient = std::exchange(holding.tensor.mutable_grad(), {});
    // One that stayed in its bucket would cost the reducer a new bucket.
    set_aside_.push_back(Bucket::is_view(gradient) ? gradient.clone() : gradient);
  }
  for (League& league : leagues_) {
    league.unfinished = league.parts;
  }
}

void Holdings::before_backward(int part, bool is_last) {
  for (League& league : leagues_) {
    if (is_last && league.unfinished.erase(part) != 0 && league.unfinished.empty() &&
        league.reducer) {
      league.reducer->set_sync(true);
    }
  }
}

void Holdings::reduce() {
  for (const League& league : leagues_) {
    if (league.reducer) {
      league.reducer->set_sync(false);
      league.reducer->end_step();
    }
  }
}

void Holdings::end_step(double factor) {
  const c10::NoGradGuard no_grad;
  for (std::size_t index = 0; index < holdings_.size(); ++index) {
    at::Tensor& gradient = holdings_[index].tensor.mutable_grad();
    const at::Tensor earlier = std::exchange(set_aside_[index], {});
    if (!is_own(holdings_[index])) {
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

void Holdings::undo_step() {
  for (std::size_t index = 0; index < holdings_.size(); ++index) {
    holdings_[index].tensor.mutable_grad() = std::exchange(set_aside_[index], {});
  }
}

std::vector<at::Tensor> Holdings::gradients() const {
  std::vector<at::Tensor> gradients;
  for (const Holding& holding : holdings_) {
    if (holding.tensor.grad().defined()) {
      gradients.push_back(holding.tensor.grad());
    }
  }
  return gradients;
}

}  // namespace isograd

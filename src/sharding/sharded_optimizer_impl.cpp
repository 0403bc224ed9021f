// How the sharded optimizer follows the user's groups and keeps its state. update.cpp has its step.

#include "sharding/sharded_optimizer_impl.h"

#include <c10/core/GradMode.h>
#include <isograd/error.h>

#include "base/text.h"
#include "comm/agreement.h"
#include "device/streams.h"
#include "sharding/sharded_param.h"

namespace isograd {
namespace {

LocalOptimizerFactory checked(LocalOptimizerFactory local_factory) {
  if (!local_factory.elementwise) {
    refuse_coupling(local_factory);
  }
  return local_factory;
}

void check_parameter(const at::Tensor& parameter, const Communicator& comm) {
  if (const std::optional<FlatShards> weights = layout_of(parameter).weights) {
    check_same_ranks(*weights, comm);
    return;
  }
  if (is_lazy(parameter.device())) {
    throw UsageError("ShardedOptimizer cannot divide the parameters of a lazy device.");
  }
  check_writable("ShardedOptimizer", parameter);
}

std::string describe_parameter(const at::Tensor& parameter, const std::string& place) {
  return text(place, " as ", name_of(parameter.scalar_type()), " ", parameter.sizes(), " on ",
              parameter.device().type(), parameter.requires_grad() ? "" : ", frozen");
}

}  // namespace

ShardedOptimizerImpl::ShardedOptimizerImpl(std::shared_ptr<Optimizer> outer,
                                           LocalOptimizerFactory local_factory,
                                           Communicator& parent)
    : outer_(std::move(outer)),
      local_factory_(checked(std::move(local_factory))),
      comm_(parent.duplicate()),
      partitioner_(comm_->info().size(), local_factory_.elementwise
                                             ? Partitioner::Cut::Slices
                                             : Partitioner::Cut::WholeTensors) {}

void ShardedOptimizerImpl::follow_groups() {
  if (!outer_) {
    throw UsageError("The ShardedOptimizer has been destroyed. Keep it as long as it is in use.");
  }
  const std::vector<ParamGroup> groups = outer_->groups();
  groups_.check_unchanged(groups);
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    // Only the changes, because the local optimizer may keep something of its own in its settings.
    if (const Fields changes = groups_.update_settings(group, groups[group].settings);
        !changes.empty()) {
      local_->set_settings(group, changes);
    }
  }
  if (groups.size() > groups_.size()) {
    add_groups(groups);
  }
  for (ParamShard& shard : shards_) {
    shard.follow_sharded_weights();
  }
}

// It works on copies, so that nothing has changed if the groups are refused.
void ShardedOptimizerImpl::add_groups(const std::vector<ParamGroup>& groups) {
  const std::size_t first = groups_.size();
  GroupTracker tracker = groups_;
  for (std::size_t group = first; group < groups.size(); ++group) {
    for (const at::Tensor& parameter : groups[group].parameters) {
      check_parameter(parameter, *comm_);
    }
    tracker.add(groups[group].parameters);
    tracker.update_settings(group, groups[group].settings);
  }
  require_same("the comparison of the optimizers", kind(),
               tracker.describe(first, describe_parameter));

  const c10::NoGradGuard no_grad;
  Partitioner partitioner = partitioner_;
  std::vector<ParamShard> added;
  std::vector<std::vector<at::Tensor>> slices;
  for (std::size_t group = first; group < groups.size(); ++group) {
    slices.emplace_back();
    for (const at::Tensor& parameter : tracker.parameters(group)) {
      const auto use =
          parameter.requires_grad() ? Partitioner::Use::Trainable : Partitioner::Use::Frozen;
      ParamShard& shard = added.emplace_back(
          parameter, FlatShards{comm_, partitioner.assign(parameter.numel(), use)});
      shard.refresh();
      if (shard.slice().defined()) {
        slices.back().push_back(shard.slice());
      }
    }
  }
  all_or_none(*comm_, "make its optimizer", [&] {
    if (first == 0) {
      local_ = local_factory_.make(slices);
    } else {
      std::ranges::for_each(slices, [&](const auto& group) { local_->add_group(group); });
    }
  });

  partitioner_ = std::move(partitioner);
  groups_ = std::move(tracker);
  for (ParamShard& shard : added) {
    layout_entries_.push_back(
        add_to_layout(shard.parameter(), {.states = {{this, shard.shards()}}}));
    shards_.push_back(std::move(shard));
  }
  for (std::size_t group = first; group < groups.size(); ++group) {
    local_->set_settings(group, groups[group].settings);
  }
  ++revision_;
}

void ShardedOptimizerImpl::require_same(const char* purpose, std::string first_line,
                                        const std::vector<std::string>& lines) const {
  std::vector<std::string> all{std::move(first_line)};
  all.insert(all.end(), lines.begin(), lines.end());
  comm_->run(purpose, [&](const CallScope& scope) {
    require_equal(
        scope, all,
        "Give it the same parameters and settings on every rank, and step its scheduler on all.",
        "The optimizer");
  });
}

std::vector<at::Tensor> ShardedOptimizerImpl::parameters() const {
  return c10::fmap(shards_, [](const ParamShard& shard) { return shard.parameter(); });
}

std::vector<Optimizer::ParamGroup> ShardedOptimizerImpl::groups() const {
  std::vector<ParamGroup> groups = local_ ? local_->groups() : std::vector<ParamGroup>();
  groups.resize(groups_.size());
  for (std::size_t group = 0; group < groups.size(); ++group) {
    groups[group].parameters = groups_.parameters(group);
  }
  return groups;
}

void ShardedOptimizerImpl::set_settings(std::size_t group, const Fields& settings) {
  outer_->set_settings(group, settings);
  local_->set_settings(group, settings);
}

std::vector<Fields> ShardedOptimizerImpl::states() const {
  std::vector<Fields> own = local_ ? local_->states() : std::vector<Fields>();
  auto next = own.begin();
  return c10::fmap(shards_, [&](const ParamShard& shard) {
    Fields state = shard.slice().defined() ? std::move(*next++) : Fields();
    shard.save_master(state);
    return state;
  });
}

void ShardedOptimizerImpl::set_states(std::vector<Fields> states) {
  const c10::NoGradGuard no_grad;
  std::vector<Fields> own;
  std::vector<at::Tensor> masters(shards_.size());
  for (std::size_t index = 0; index < shards_.size(); ++index) {
    if (shards_[index].slice().defined()) {
      masters[index] = shards_[index].extract_master(states[index]);
      own.push_back(std::move(states[index]));
    }
  }
  if (local_) {
    local_->set_states(std::move(own));
  }
  for (std::size_t index = 0; index < shards_.size(); ++index) {
    shards_[index].load_master(masters[index]);
  }
  ++revision_;
}

}  // namespace isograd

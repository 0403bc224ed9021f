// How the engine follows the user's groups and keeps its state. engine_step.cpp has the update.

#include "sharding/sharded_optimizer_impl.h"

#include <c10/core/GradMode.h>
#include <c10/util/hash.h>
#include <isograd/error.h>

#include <algorithm>
#include <limits>

#include "base/text.h"
#include "comm/agreement.h"
#include "device/streams.h"
#include "gradients/sharded_gradient.h"
#include "sharding/fields.h"

namespace isograd {
namespace {

constexpr const char* kComparison = "the comparison of the optimizers";

LocalOptimizerFactory checked(LocalOptimizerFactory local_factory) {
  if (!local_factory.elementwise) {
    refuse_coupling(local_factory);
  }
  return local_factory;
}

bool same_tensors(const std::vector<at::Tensor>& first, const std::vector<at::Tensor>& second) {
  return std::ranges::equal(first, second, &at::Tensor::is_same);
}

void check_parameter(const at::Tensor& parameter, const Communicator& comm) {
  if (const ShardedParam* weights = ShardedParam::of(parameter)) {
    check_same_ranks(*weights, comm);
    return;
  }
  if (is_lazy(parameter.device())) {
    throw UsageError("ShardedOptimizer cannot divide the parameters of a lazy device.");
  }
  check_writable("ShardedOptimizer", parameter);
}

}  // namespace

ShardedOptimizerImpl::ShardedOptimizerImpl(std::shared_ptr<Optimizer> outer,
                                           LocalOptimizerFactory local_factory,
                                           Communicator& parent)
    : outer_(std::move(outer)),
      local_factory_(checked(std::move(local_factory))),
      comm_(parent.duplicate()),
      rank_(comm_->info().rank),
      partitioner_(comm_->info().size(), local_factory_.elementwise
                                             ? Partitioner::Cut::Slices
                                             : Partitioner::Cut::WholeTensors) {}

void ShardedOptimizerImpl::follow_groups() {
  if (!outer_) {
    throw UsageError("The ShardedOptimizer has been destroyed. Keep it as long as it is in use.");
  }
  const std::vector<Group> groups = outer_->groups();
  for (std::size_t group = 0; group < followed_.size(); ++group) {
    if (group >= groups.size() || !same_tensors(groups[group].parameters, followed_[group].given)) {
      throw UsageError(text("The parameters of the ShardedOptimizer's group ", group,
                            " have been changed. Use add_param_group, or make a new optimizer."));
    }
    follow_settings(group, groups[group].settings);
  }
  if (groups.size() > followed_.size()) {
    add_groups(groups);
  }
  // A slice from before its parameter was sharded would keep the whole weights alive.
  for (const Entry& entry : entries_) {
    const ShardedParam* weights = ShardedParam::of(entry.parameter);
    if (weights != nullptr && weights->spec() == entry.spec && entry.slice.defined() &&
        !entry.master.defined() && !entry.slice.is_alias_of(weights->own())) {
      entry.slice.set_data(flat_view(weights->own(), 0, entry.sizes));
    }
  }
}

void ShardedOptimizerImpl::follow_settings(std::size_t group, const Fields& settings) {
  Followed& followed = followed_[group];
  // Only the changes, because the rule may keep something of its own in its settings.
  Fields changes;
  for (const auto& [name, value] : settings) {
    const auto old = followed.settings.find(name);
    if (old == followed.settings.end() || old->second != value) {
      changes.emplace(name, value);
    }
  }
  if (changes.empty() && settings.size() == followed.settings.size()) {
    return;
  }
  local_->set_settings(group, changes);
  followed.settings = settings;
  followed.hash = 0;
  for (const auto& [name, value] : settings) {
    followed.hash = c10::get_hash(followed.hash, name, describe(value));
  }
}

void ShardedOptimizerImpl::add_groups(const std::vector<Group>& groups) {
  const std::size_t first = followed_.size();
  std::vector<Followed> added;
  std::vector<std::string> lines{local_factory_.kind};
  ska::flat_hash_map<const c10::TensorImpl*, std::size_t> homes;
  for (std::size_t group = first; group < groups.size(); ++group) {
    Followed& followed = added.emplace_back(Followed{.given = groups[group].parameters});
    for (const at::Tensor& parameter : followed.given) {
      check_parameter(parameter, *comm_);
      const auto [home, is_new] = homes.emplace(parameter.unsafeGetTensorImpl(), group);
      if (home->second != group || indices_.count(home->first) != 0) {
        throw UsageError(text("A parameter of group ", group, " is in an earlier group too."));
      }
      // A module lists a tied parameter once for each of its names.
      if (is_new) {
        lines.push_back(text("parameter ", followed.parameters.size(), " of group ", group, " as ",
                             name_of(parameter.scalar_type()), " ", parameter.sizes(), " on ",
                             parameter.device().type(),
                             parameter.requires_grad() ? "" : ", frozen"));
        followed.parameters.push_back(parameter);
      }
    }
    std::ranges::move(describe_settings(group, groups[group].settings), std::back_inserter(lines));
  }
  comm_->run(kComparison, [&](const CallScope& scope) {
    require_equal(scope, lines, kSameOptimizer, "The optimizer");
  });

  const c10::NoGradGuard no_grad;
  Partitioner partitioner = partitioner_;
  std::vector<Entry> entries;
  std::vector<std::vector<at::Tensor>> slices(added.size());
  for (std::size_t group = 0; group < added.size(); ++group) {
    for (const at::Tensor& parameter : added[group].parameters) {
      const ShardSpec spec = partitioner.assign(parameter.numel(), parameter.requires_grad()
                                                                       ? Partitioner::Use::Trainable
                                                                       : Partitioner::Use::Frozen);
      Entry& entry =
          entries.emplace_back(Entry{parameter, spec, own_sizes(parameter.sizes(), spec, rank_)});
      open(entry);
      if (entry.slice.defined()) {
        slices[group].push_back(entry.slice);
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

  partitioner_ = partitioner;
  for (Entry& entry : entries) {
    indices_.emplace(entry.parameter.unsafeGetTensorImpl(), entries_.size());
    entries_.push_back(std::move(entry));
  }
  for (Followed& followed : added) {
    followed_.push_back(std::move(followed));
    follow_settings(followed_.size() - 1, groups[followed_.size() - 1].settings);
  }
  ++revision_;
}

std::vector<std::string> ShardedOptimizerImpl::describe_settings(std::size_t group,
                                                                 const Fields& settings) {
  std::vector<std::string> lines;
  for (const auto& [name, value] : settings) {
    lines.push_back(text(name, "=", describe(value), " in group ", group));
  }
  return lines;
}

std::vector<Optimizer::Group> ShardedOptimizerImpl::groups() const {
  std::vector<Group> groups = local_ ? local_->groups() : std::vector<Group>();
  groups.resize(followed_.size());
  for (std::size_t group = 0; group < groups.size(); ++group) {
    groups[group].parameters = followed_[group].parameters;
  }
  return groups;
}

void ShardedOptimizerImpl::set_settings(std::size_t group, const Fields& settings) {
  outer_->set_settings(group, settings);
  local_->set_settings(group, settings);
}

std::vector<Fields> ShardedOptimizerImpl::states() const {
  std::vector<Fields> own = local_ ? local_->states() : std::vector<Fields>();
  std::vector<Fields> states(entries_.size());
  auto next = own.begin();
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    const Entry& entry = entries_[index];
    if (entry.slice.defined()) {
      states[index] = std::move(*next++);
    }
    // Before the first update they are the weights themselves, or older than those.
    if (entry.master.defined() && entry.updated) {
      states[index][kMasterWeights] = entry.master;
    }
  }
  return states;
}

void ShardedOptimizerImpl::set_states(std::vector<Fields> states) {
  const c10::NoGradGuard no_grad;
  std::vector<Fields> own;
  std::vector<at::Tensor> masters(entries_.size());
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    Entry& entry = entries_[index];
    if (!entry.slice.defined()) {
      continue;
    }
    const auto master = states[index].extract(kMasterWeights);
    if (master || !states[index].empty()) {
      widen(entry, entry.slice);
    }
    if (master && entry.master.defined()) {
      masters[index] = buffer_of(master.mapped(), kMasterWeights, entry.master);
    }
    own.push_back(std::move(states[index]));
  }
  if (local_) {
    local_->set_states(std::move(own));
  }
  for (std::size_t index = 0; index < entries_.size(); ++index) {
    Entry& entry = entries_[index];
    entry.updated = masters[index].defined();
    if (entry.updated) {
      entry.master.copy_(masters[index]);
    } else if (entry.master.defined()) {
      // Equal to no weight, so that the next step starts from the weights.
      entry.master.fill_(std::numeric_limits<float>::quiet_NaN());
    }
  }
  ++revision_;
}

std::optional<ShardSpec> ShardedOptimizerImpl::spec_of(const at::Tensor& parameter) const {
  const auto found = indices_.find(parameter.unsafeGetTensorImpl());
  return found != indices_.end() ? std::optional(entries_[found->second].spec) : std::nullopt;
}

}  // namespace isograd

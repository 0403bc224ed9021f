#include "sharding/sharded_optimizer_impl.h"

#include <ATen/ops/_foreach_div.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <isograd/error.h>

#include "base/text.h"
#include "comm/agreement.h"
#include "device/streams.h"
#include "device/tensors.h"
#include "gradients/gradient_accessor.h"
#include "sharding/aliasing.h"
#include "sharding/chunked_updates.h"
#include "sharding/clipping.h"
#include "sharding/elementwise.h"
#include "sharding/fields.h"
#include "sharding/half_updated.h"
#include "sharding/sharded_param.h"
#include "trace/span.h"

namespace isograd {
namespace {

constexpr const char* kUpdate = "the sharded optimizer's step()";

/// Collective. The smallest and the largest of the ranks' values.
template <typename T>
std::pair<T, T> extremes_of(Communicator& comm, T value) {
  const at::Tensor both = at::tensor({-value, value}, c10::CppTypeToScalarType<T>::value);
  comm.run(Operation::all_reduce(both, ReduceOp::Max), kUpdate);
  return {-both.const_data_ptr<T>()[0], both.const_data_ptr<T>()[1]};
}

/// Gives the tensors new gradients, since the old ones may be the user's.
void divide_gradients(const std::vector<at::Tensor>& tensors, double divisor) {
  if (tensors.empty()) {
    return;
  }
  const std::vector<at::Tensor> quotients = at::_foreach_div(
      c10::fmap(tensors, [](const at::Tensor& each) { return each.grad(); }), divisor);
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    tensors[index].mutable_grad() = quotients[index];
  }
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
              parameter.device().type(), describe_split(parameter),
              parameter.requires_grad() ? "" : ", frozen");
}

}  // namespace

ShardedOptimizerImpl::ShardedOptimizerImpl(std::shared_ptr<Optimizer> outer,
                                           LocalOptimizerFactory local_factory,
                                           Communicator& parent)
    : outer_(std::move(outer)),
      local_factory_(refuse_coupling(std::move(local_factory), *outer_)),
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
  if (groups.size() > groups_.size()) {
    add_groups(groups);
  }
  for (std::size_t group = 0; group < groups_.size(); ++group) {
    // Only the changes, because the local optimizer may keep something of its own in its settings.
    groups_.update_settings(group, groups[group].settings,
                            [&](const Fields& changes) { local_->set_settings(group, changes); });
  }
  for (ParamShard& shard : shards_) {
    if (const ShardSpec& spec = shard.shards().spec; spec.count != shard.parameter().numel()) {
      throw UsageError(
          describe_resize(text("Parameter ", &shard - shards_.data()), spec, shard.parameter()));
    }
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
    refuse_tensor_ranks(groups[group].parameters, *comm_, "The ShardedOptimizer's group");
    if (!local_factory_.elementwise && !local_factory_.is_vetted_for_slices &&
        tensor_ranks_of(groups[group].parameters)) {
      require_elementwise(local_factory_, groups.size(), group,
                          groups[group].parameters.front().device());
    }
    tracker.add(groups[group].parameters);
    tracker.update_settings(group, groups[group].settings, [](const Fields&) {});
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
      EditBatch no_edits;
      shard.refresh(no_edits);
      if (shard.slice().defined()) {
        slices.back().push_back(shard.slice());
        if (local_factory_.on_slice) {
          local_factory_.on_slice(shard.slice(), parameter);
        }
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
  for (std::size_t group = first; group < groups.size(); ++group) {
    groups_.add(groups[group].parameters);
  }
  for (ParamShard& shard : added) {
    layout_entries_.push_back(
        add_to_layout(shard.parameter(), {.states = {{this, shard.shards()}}}));
    shards_.push_back(std::move(shard));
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

bool ShardedOptimizerImpl::agree_on_update(const LossScale& loss_scale) const {
  // Usually the ranks agree on everything, which one hash shows.
  std::size_t hash = c10::get_hash(loss_scale.scale, loss_scale.overflow, groups_.settings_hash());
  for (const ParamShard& shard : shards_) {
    hash = c10::hash_combine(hash, shard.parameter().grad().defined() ? 1 : 0);
  }
  const auto [least, most] = extremes_of(*comm_, static_cast<std::int64_t>(hash & INT64_MAX));
  if (least == most) {
    return loss_scale.overflow;
  }
  require_same(kUpdate, text("the loss scale ", describe(loss_scale.scale)),
               groups_.describe(0, [](const at::Tensor& parameter, const std::string& place) {
                 return text(parameter.grad().defined() ? "a" : "no", " gradient for ", place);
               }));
  return agree_on_overflow(*comm_, loss_scale.overflow);
}

void ShardedOptimizerImpl::warn_if_gradients_differ() const {
  double sum = 0;
  for (const ParamShard& shard : shards_) {
    if (const at::Tensor& gradient = shard.parameter().grad();
        gradient.defined() && !is_sealed(gradient) && !gradient.is_sparse()) {
      sum += at::linalg_vector_norm(gradient.to(widened(gradient.scalar_type()))).item<double>();
    }
  }
  const auto [least, most] = extremes_of(*comm_, sum);
  if (comm_->info().rank == 0 && most - least > 1e-3 * most) {
    warn(
        "The ranks of a ShardedOptimizer have different gradients, and each will use only its own. "
        "Wrap the model for data parallel, which averages them.");
  }
}

void ShardedOptimizerImpl::refuse_aliases() {
  std::size_t addresses = 0;
  for (const ParamShard& shard : shards_) {
    if (const at::Tensor& parameter = shard.parameter(); parameter.grad().defined()) {
      addresses =
          c10::get_hash(addresses, is_sealed(parameter) ? nullptr : parameter.const_data_ptr());
    }
  }
  if (addresses == checked_addresses_) {
    return;
  }
  const std::vector<at::Tensor> all = parameters();
  // One process applies both updates to the memory, one after the other. So does a single rank that
  // updates both in place.
  const auto is_in_place = [&](std::size_t index) {
    return comm_->info().size() == 1 && is_contiguous(all[index]) && !shards_[index].has_master();
  };
  if (const auto aliases = find_aliases(all, [&](std::size_t one, std::size_t other) {
        return all[one].grad().defined() && all[other].grad().defined() &&
               !(is_in_place(one) && is_in_place(other));
      })) {
    throw UsageError(
        text("Parameters ", aliases->first, " and ", aliases->second,
             " of the ShardedOptimizer share memory, which two ranks cannot update in turn. To tie "
             "weights, use one parameter in both places, and transpose it in forward if need be."));
  }
  checked_addresses_ = addresses;
}

void ShardedOptimizerImpl::step(const LossScale& loss_scale, const std::function<void()>& edit) {
  const Span span(Activity::Update, "update");
  follow_groups();
  refuse_aliases();
  const c10::NoGradGuard no_grad;
  if (agree_on_update(loss_scale)) {
    return;
  }
  if (!edit && !std::exchange(has_stepped_, true)) {
    warn_if_gradients_differ();
  }

  std::vector<std::pair<ParamShard*, ParamShard::Weights>> updates;
  const auto drop_gradients = c10::make_scope_exit([&] {
    for (const auto& [shard, weights] : updates) {
      if (shard->slice().defined()) {
        shard->slice().mutable_grad().reset();
      }
    }
  });
  updates.reserve(shards_.size());
  ShardBatcher batcher;
  CopyBatch copies;
  EditBatch edits;
  std::vector<at::Tensor> scaled_slices;
  for (ParamShard& shard : shards_) {
    const at::Tensor& given = shard.parameter().grad();
    if (!given.defined() && !edit) {
      continue;
    }
    at::Tensor gradient;
    if (!edit) {
      // An optimizer that gets whole tensors may want them sparse, as SparseAdam does.
      gradient = given.is_sparse() && !local_factory_.elementwise
                     ? given.detach().to(widened(shard.parameter().scalar_type()))
                     : GradientAccessor(shard.parameter()).range(shard.shards(), copies);
    }
    const ParamShard::Weights& weights = updates.emplace_back(&shard, shard.refresh(edits)).second;
    if (shard.slice().defined()) {
      if (gradient.defined() && loss_scale.scale != 1) {
        scaled_slices.push_back(shard.slice());
      }
      shard.slice().mutable_grad() = std::move(gradient);
    }
    if (weights.whole.defined() && comm_->info().size() > 1) {
      shard.share(weights);
      batcher.add(weights.whole.scalar_type(), weights.whole.device(),
                  {shard.shards().spec, weights.whole, weights.own});
    }
  }
  copies.finish();
  edits.finish();
  divide_gradients(scaled_slices, loss_scale.scale);
  ++revision_;
  // A failure from here on leaves some weights updated, so it must fail the job, as `run` sees to.
  comm_->run(kUpdate, [&](const CallScope& scope) {
    auto on_failure = c10::make_scope_exit([&] { mark_half_updated(parameters()); });
    ChunkedUpdates chunked;
    for (const auto& [shard, weights] : updates) {
      if (scope.info().size() > 1 && !edit) {
        chunked.defer(*local_, *shard, weights);
      }
    }
    edit ? edit() : local_->step();
    for (const auto& [shard, weights] : updates) {
      shard->write_back(weights, copies);
    }
    copies.finish();
    for (const ShardBatch& batch : batcher.all()) {
      all_gather_coalesced(scope, batch, chunked.producer_for(batch));
    }
    on_failure.release();
  });
  for (const auto& [shard, weights] : updates) {
    if (weights.whole.defined() && !is_contiguous(shard->parameter())) {
      copy_values(shard->parameter(), weights.whole);
    }
    bump_version(shard->parameter());
  }
}

at::Tensor ShardedOptimizerImpl::gradient_norm(double norm_type,
                                               std::optional<std::vector<at::Tensor>> only) {
  follow_groups();
  const std::vector<at::Tensor> all = parameters();
  return isograd::gradient_norm(*comm_, all,
                                {.order = norm_type,
                                 .optimizer = this,
                                 .only = std::move(only),
                                 .tensor_ranks = tensor_ranks_of(all).get()});
}

void ShardedOptimizerImpl::clip(const at::Tensor& norm, double max_norm) const {
  clip_gradients(parameters(), norm, max_norm);
}

}  // namespace isograd

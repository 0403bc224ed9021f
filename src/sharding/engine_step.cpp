// How the engine clips gradients and updates weights.

#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <isograd/error.h>

#include <algorithm>
#include <deque>
#include <span>
#include <unordered_set>

#include "base/text.h"
#include "comm/agreement.h"
#include "device/streams.h"
#include "gradients/sharded_gradient.h"
#include "sharding/clipping.h"
#include "sharding/fields.h"
#include "sharding/partial_model.h"
#include "sharding/sharded_optimizer_impl.h"
#include "trace/span.h"

namespace isograd {
namespace {

constexpr const char* kStep = "the sharded optimizer's step()";

/// Points `slice` at `values`, unless it is there already.
void aim(at::Tensor& slice, const at::Tensor& values) {
  if (!slice.defined()) {
    slice = values.variable_data();
    slice.set_requires_grad(values.is_floating_point() || values.is_complex());
  } else if (slice.const_data_ptr() != values.const_data_ptr() || slice.dtype() != values.dtype()) {
    slice.set_data(values);
  }
}

/// From this size on, a slice would have left the cache between its update and its sending.
constexpr std::size_t kLongSliceBytes = std::size_t{256} << 10;

/// By this rank's range of the weights.
using Deferred = ska::flat_hash_map<const c10::TensorImpl*, LocalOptimizer::ChunkedUpdate>;

/// Makes the deferred updates of a shipment as their elements are needed.
Producer producer_of(const ShardBatch& batch, const Deferred& deferred) {
  struct Task {
    const LocalOptimizer::ChunkedUpdate* update;
    /// Among all that this rank sends.
    std::int64_t start;
    std::int64_t size;
    std::int64_t done = 0;
  };
  std::deque<Task> tasks;
  std::int64_t start = 0;
  for (const TensorShard& shard :
       deferred.empty() ? std::span<const TensorShard>() : batch.shards) {
    if (const auto found = deferred.find(shard.own.unsafeGetTensorImpl());
        found != deferred.end()) {
      tasks.push_back({&found->second, start, shard.own.numel()});
    }
    start += shard.own.defined() ? shard.own.numel() : 0;
  }
  return [tasks = std::move(tasks)](std::int64_t needed) mutable {
    while (!tasks.empty() && tasks.front().start + tasks.front().done < needed) {
      auto& [update, first, size, done] = tasks.front();
      const std::int64_t vectors = ((std::min(needed - first, size) - 1) / kVectorElements) + 1;
      const std::int64_t end = std::min(vectors * kVectorElements, size);
      (*update)(std::exchange(done, end), end);
      if (end == size) {
        tasks.pop_front();
      }
    }
  };
}

}  // namespace

void ShardedOptimizerImpl::widen(Entry& entry, const at::Tensor& own) {
  if (const at::ScalarType dtype = widened(own.scalar_type());
      dtype != own.scalar_type() && !entry.master.defined()) {
    entry.master = contiguous_as(own, dtype);
    aim(entry.slice, entry.master);
  }
}

ShardedOptimizerImpl::Weights ShardedOptimizerImpl::open(Entry& entry) const {
  Weights weights;
  if (ShardedParam* spec = ShardedParam::of(entry.parameter)) {
    if (spec->spec() != entry.spec) {
      spec->repartition(entry.spec);
    }
    weights.own = flat_view(spec->own_to_write(), 0, entry.sizes);
  } else {
    weights.whole = contiguous(entry.parameter);
  }
  if (!entry.spec.is_owner(rank_)) {
    return weights;
  }
  if (weights.whole.defined()) {
    weights.own = flat_view(weights.whole, entry.spec.range(rank_).begin, entry.sizes);
  }
  const at::Tensor& own = weights.own;
  if (entry.master.defined() && widened(own.scalar_type()) != own.scalar_type()) {
    // Where the weights are no longer the rounded master, something has loaded or edited them.
    const at::Tensor master = entry.master.to(own.device());
    entry.master = at::where(master.to(own.dtype()) == own, master, own.to(master.dtype()));
  } else {
    entry.master.reset();
  }
  if (entry.parameter.requires_grad() || entry.parameter.grad().defined()) {
    widen(entry, own);
  }
  aim(entry.slice, entry.master.defined() ? entry.master : own);
  return weights;
}

at::Tensor ShardedOptimizerImpl::own_gradient(const Entry& entry) const {
  const at::Tensor& gradient = entry.parameter.grad();
  const at::ScalarType dtype = widened(entry.parameter.scalar_type());
  if (ShardedGradient* sharded = ShardedGradient::of(gradient)) {
    if (sharded->spec() != entry.spec) {
      throw UsageError(
          "A gradient has been sharded for another optimizer. Give the parallel model this one.");
    }
    const at::Tensor& own = sharded->own();
    return own.scalar_type() == dtype ? own : own.to(dtype);
  }
  if (!entry.spec.is_owner(rank_)) {
    return {};
  }
  if (gradient.is_sparse() && !local_factory_.elementwise) {
    return gradient.detach().to(dtype);
  }
  const at::Tensor own = flat_view(contiguous_as(gradient, gradient.scalar_type()),
                                   entry.spec.range(rank_).begin, entry.sizes);
  return own.scalar_type() == dtype ? own : contiguous_as(own, dtype);
}

std::vector<std::string> ShardedOptimizerImpl::describe_step(const LossScale& loss_scale) const {
  std::vector<std::string> lines{text("the loss scale ", describe(loss_scale.scale))};
  for (std::size_t group = 0; group < followed_.size(); ++group) {
    const Followed& followed = followed_[group];
    std::ranges::move(describe_settings(group, followed.settings), std::back_inserter(lines));
    for (std::size_t index = 0; index < followed.parameters.size(); ++index) {
      lines.push_back(text(followed.parameters[index].grad().defined() ? "a" : "no",
                           " gradient for parameter ", index, " of group ", group));
    }
  }
  return lines;
}

bool ShardedOptimizerImpl::agree_on_step(const CallScope& scope,
                                         const LossScale& loss_scale) const {
  std::size_t hash = c10::get_hash(loss_scale.scale);
  for (const Followed& followed : followed_) {
    hash = c10::hash_combine(hash, followed.hash);
  }
  for (const Entry& entry : entries_) {
    hash = c10::hash_combine(hash, entry.parameter.grad().defined() ? 1 : 0);
  }
  const auto own = static_cast<std::int64_t>(hash);
  const at::Tensor votes = at::tensor({own, ~own, std::int64_t{loss_scale.overflow ? 1 : 0}});
  scope.perform(Operation::all_reduce(votes, ReduceOp::Max));
  const auto* result = votes.const_data_ptr<std::int64_t>();
  if (result[0] != ~result[1]) {
    require_equal(scope, describe_step(loss_scale), kSameOptimizer, "The optimizer");
  }
  return result[2] != 0;
}

void ShardedOptimizerImpl::look_for_unequal_gradients(const CallScope& scope) const {
  double sum = 0;
  for (const Entry& entry : entries_) {
    if (const at::Tensor& gradient = entry.parameter.grad();
        gradient.defined() && !is_sealed(gradient) && !gradient.is_sparse()) {
      sum += at::linalg_vector_norm(gradient.to(widened(gradient.scalar_type()))).item<double>();
    }
  }
  const at::Tensor extremes = at::tensor({sum, -sum});
  scope.perform(Operation::all_reduce(extremes, ReduceOp::Max));
  const auto* result = extremes.const_data_ptr<double>();
  if (rank_ == 0 && result[0] + result[1] > 1e-3 * result[0]) {
    warn(
        "The ranks of a ShardedOptimizer have different gradients, and each will use only its own. "
        "Wrap the model for data parallel, which averages them.");
  }
}

void ShardedOptimizerImpl::step(const LossScale& loss_scale) {
  const Span span(Activity::Update, "update");
  follow_groups();
  const c10::NoGradGuard no_grad;
  bool overflow = false;
  comm_->run(kStep, [&](const CallScope& scope) {
    overflow = agree_on_step(scope, loss_scale);
    if (!overflow && !std::exchange(has_stepped_, true)) {
      look_for_unequal_gradients(scope);
    }
  });
  if (overflow) {
    return;
  }

  std::vector<std::pair<Entry*, Weights>> updates;
  const auto drop_gradients = c10::make_scope_exit([&] {
    for (const auto& [entry, weights] : updates) {
      if (entry->slice.defined()) {
        entry->slice.mutable_grad().reset();
      }
    }
  });
  updates.reserve(entries_.size());
  ShardBatcher batcher;
  for (Entry& entry : entries_) {
    if (!entry.parameter.grad().defined()) {
      continue;
    }
    at::Tensor gradient = own_gradient(entry);
    const Weights& weights = updates.emplace_back(&entry, open(entry)).second;
    if (entry.slice.defined()) {
      entry.slice.mutable_grad() =
          loss_scale.scale == 1 ? std::move(gradient) : gradient / loss_scale.scale;
    }
    if (weights.whole.defined()) {
      batcher.add(weights.whole.scalar_type(), weights.whole.device(),
                  {entry.spec, weights.whole, weights.own});
    }
  }
  ++revision_;
  // A failure from here on leaves some weights updated, so it is one of the job.
  comm_->run(kStep, [&](const CallScope& scope) {
    Deferred deferred;
    // Several threads need long pieces, and gain more than the cache does.
    const bool defers = scope.info().size() > 1 && at::get_num_threads() == 1;
    for (const auto& [entry, weights] : updates) {
      if (defers && weights.whole.defined() && entry->slice.defined() && !entry->master.defined() &&
          weights.own.is_cpu() && weights.own.nbytes() >= kLongSliceBytes) {
        if (LocalOptimizer::ChunkedUpdate update = local_->defer(entry->slice)) {
          deferred.emplace(weights.own.unsafeGetTensorImpl(), std::move(update));
        }
      }
    }
    local_->step();
    for (const auto& [entry, weights] : updates) {
      entry->updated = true;
      // An optimizer may also give its parameter other memory.
      if (entry->slice.defined() && entry->slice.const_data_ptr() != weights.own.const_data_ptr()) {
        copy_values(weights.own, entry->slice);
        entry->master = entry->master.defined() ? alias_of(entry->slice) : at::Tensor();
      }
    }
    for (const ShardBatch& batch : batcher.all()) {
      if (scope.info().size() > 1) {
        all_gather_coalesced(scope, batch, producer_of(batch, deferred));
      }
    }
  });
  for (const auto& [entry, weights] : updates) {
    if (weights.whole.defined() && !is_contiguous(entry->parameter)) {
      copy_values(entry->parameter, weights.whole);
    }
    entry->parameter.unsafeGetTensorImpl()->bump_version();
  }
}

at::Tensor ShardedOptimizerImpl::gradient_norm(
    double norm_type, const std::optional<std::vector<at::Tensor>>& counted) {
  JointNorm norm(norm_type);
  follow_groups();
  const c10::NoGradGuard no_grad;
  std::unordered_set<const c10::TensorImpl*> chosen;
  for (const at::Tensor& parameter : counted.value_or(std::vector<at::Tensor>())) {
    chosen.insert(parameter.unsafeGetTensorImpl());
  }
  for (const Entry& entry : entries_) {
    const at::Tensor& parameter = entry.parameter;
    if (PartialModel::has(parameter)) {
      throw UsageError(
          "This optimizer has only one stage of a pipeline, so its norm is not the model's. Use "
          "the pipeline's clip_grad_norm.");
    }
    const bool counts = parameter.grad().defined() &&
                        (!counted || chosen.contains(parameter.unsafeGetTensorImpl()));
    norm.add(parameter, counts ? own_gradient(entry) : at::Tensor());
  }
  return norm.total(*comm_, JointNorm::Meeting::OnTheDevice);
}

void ShardedOptimizerImpl::clip(const at::Tensor& norm, double max_norm) {
  std::vector<at::Tensor> gradients;
  for (const Entry& entry : entries_) {
    if (const at::Tensor& gradient = entry.parameter.grad(); gradient.defined()) {
      ShardedGradient* sharded = ShardedGradient::of(gradient);
      gradients.push_back(sharded != nullptr ? sharded->own() : gradient);
    }
  }
  clip_gradients(gradients, norm, max_norm);
}

}  // namespace isograd

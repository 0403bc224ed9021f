// How the sharded optimizer updates weights and clips gradients.

#include <ATen/TensorOperators.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include "base/text.h"
#include "device/tensors.h"
#include "gradients/gradient_accessor.h"
#include "sharding/chunked_updates.h"
#include "sharding/clipping.h"
#include "sharding/fields.h"
#include "sharding/sharded_optimizer_impl.h"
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

}  // namespace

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

void ShardedOptimizerImpl::step(const LossScale& loss_scale) {
  const Span span(Activity::Update, "update");
  follow_groups();
  const c10::NoGradGuard no_grad;
  if (agree_on_update(loss_scale)) {
    return;
  }
  if (!std::exchange(has_stepped_, true)) {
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
  for (ParamShard& shard : shards_) {
    const at::Tensor& given = shard.parameter().grad();
    if (!given.defined()) {
      continue;
    }
    // An optimizer that gets whole tensors may want them sparse, as SparseAdam does.
    at::Tensor gradient = given.is_sparse() && !local_factory_.elementwise
                              ? given.detach().to(widened(shard.parameter().scalar_type()))
                              : GradientAccessor(shard.parameter()).range(shard.shards());
    const ParamShard::Weights& weights = updates.emplace_back(&shard, shard.refresh()).second;
    if (shard.slice().defined()) {
      shard.slice().mutable_grad() =
          loss_scale.scale == 1 ? std::move(gradient) : gradient / loss_scale.scale;
    }
    if (weights.whole.defined() && comm_->info().size() > 1) {
      batcher.add(weights.whole.scalar_type(), weights.whole.device(),
                  {shard.shards().spec, weights.whole, weights.own});
    }
  }
  ++revision_;
  // A failure from here on leaves some weights updated, so it must fail the job, as `run` sees to.
  comm_->run(kUpdate, [&](const CallScope& scope) {
    ChunkedUpdates chunked;
    for (const auto& [shard, weights] : updates) {
      if (scope.info().size() > 1) {
        chunked.defer(*local_, *shard, weights);
      }
    }
    local_->step();
    for (const auto& [shard, weights] : updates) {
      shard->write_back(weights);
    }
    for (const ShardBatch& batch : batcher.all()) {
      all_gather_coalesced(scope, batch, chunked.producer_for(batch));
    }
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
  return isograd::gradient_norm(*comm_, parameters(),
                                {.order = norm_type, .optimizer = this, .only = std::move(only)});
}

void ShardedOptimizerImpl::clip(const at::Tensor& norm, double max_norm) const {
  clip_gradients(parameters(), norm, max_norm);
}

}  // namespace isograd

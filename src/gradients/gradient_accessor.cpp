#include "gradients/gradient_accessor.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <c10/core/GradMode.h>
#include <isograd/error.h>

#include "comm/communicator.h"
#include "device/batches.h"
#include "device/tensors.h"
#include "gradients/bucket.h"
#include "gradients/sharded_gradient.h"

namespace isograd {
namespace {

at::Tensor range_of(const at::Tensor& gradient, const FlatShards& shards, at::ScalarType dtype,
                    CopyBatch& copies) {
  if (ShardedGradient* sharded = ShardedGradient::of(gradient)) {
    if (sharded->spec() != shards.spec) {
      throw UsageError(
          "A gradient has been sharded for another optimizer. Give the parallel model this one.");
    }
    const at::Tensor& own = sharded->own();
    return own.scalar_type() == dtype ? own : own.to(dtype);
  }
  const int rank = shards.comm->info().rank;
  if (!shards.spec.is_owner(rank)) {
    return {};
  }
  const at::Tensor own =
      flat_view(contiguous_as(gradient, gradient.scalar_type()), shards.own().begin,
                own_sizes(gradient.sizes(), shards.spec, rank));
  return own.scalar_type() == dtype ? own : copies.convert(own, dtype);
}

at::Tensor range_of(const at::Tensor& gradient, const FlatShards& shards, at::ScalarType dtype) {
  CopyBatch copies;
  at::Tensor range = range_of(gradient, shards, dtype, copies);
  copies.finish();
  return range;
}

}  // namespace

std::optional<std::int64_t> GradientAccessor::first_own_element() const {
  const ShardedGradient* sharded = ShardedGradient::of(parameter_.grad());
  return sharded != nullptr ? std::optional(sharded->first_own_element()) : std::nullopt;
}

std::optional<FlatShards> GradientAccessor::shards() const {
  const ShardedGradient* sharded = ShardedGradient::of(parameter_.grad());
  return sharded != nullptr ? std::optional(sharded->shards()) : std::nullopt;
}

at::Tensor GradientAccessor::values() const {
  ShardedGradient* sharded = ShardedGradient::of(parameter_.grad());
  return sharded != nullptr ? sharded->own() : parameter_.grad();
}

at::Tensor GradientAccessor::range(const FlatShards& shards) const {
  return range_of(parameter_.grad(), shards, widened(stored_dtype(parameter_)));
}

at::Tensor GradientAccessor::range(const FlatShards& shards, CopyBatch& copies) const {
  return range_of(parameter_.grad(), shards, widened(stored_dtype(parameter_)), copies);
}

bool GradientAccessor::is_zero() const {
  const at::Tensor& gradient = parameter_.grad();
  if (const ShardedGradient* sharded = ShardedGradient::of(gradient)) {
    return sharded->is_clear();
  }
  return !exists() || (gradient.is_sparse() ? gradient._values() : gradient)
                              .count_nonzero()
                              .item<std::int64_t>() == 0;
}

std::int64_t GradientAccessor::version() const {
  const ShardedGradient* sharded = ShardedGradient::of(parameter_.grad());
  return sharded != nullptr ? sharded->times_cleared() : parameter_.grad()._version();
}

at::Tensor GradientAccessor::take() const {
  const at::Tensor gradient = std::exchange(parameter_.mutable_grad(), {});
  // A view that stayed in its bucket would make the reducer allocate a new bucket.
  return Bucket::is_view(gradient) ? gradient.clone() : gradient;
}

void GradientAccessor::restore(at::Tensor taken) const {
  parameter_.mutable_grad() = std::move(taken);
}

void GradientAccessor::accumulate(at::Tensor taken) const {
  const c10::NoGradGuard no_grad;
  at::Tensor& gradient = parameter_.mutable_grad();
  if (!exists() || !taken.defined()) {
    gradient = exists() ? gradient : std::move(taken);
  } else if (const std::optional<FlatShards> ranges = shards()) {
    if (const at::Tensor own = range_of(taken, *ranges, values().scalar_type()); own.defined()) {
      values().add_(own);
    }
  } else {
    gradient = gradient.is_sparse() ? taken + gradient : gradient.add_(taken);
  }
}

void agree_on_overflow(Communicator& comm, const at::Tensor& found_inf) {
  comm.run(Operation::all_reduce(found_inf, ReduceOp::Max),
           "the search for overflows in the gradients");
}

bool agree_on_overflow(Communicator& comm, bool found) {
  const at::Tensor found_inf = at::full({}, found, at::kBool);
  agree_on_overflow(comm, found_inf);
  return found_inf.item<bool>();
}

}  // namespace isograd

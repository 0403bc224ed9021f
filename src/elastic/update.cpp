#include "elastic/update.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "compat/autocast.h"
#include "sharding/fields.h"
#include "sharding/fused_optimizer.h"
#include "trace/span.h"

namespace isograd::elastic {
namespace {

struct Slice {
  Piece* piece;
  at::Tensor weights;
  /// What the kernel updates: the weights or, for 16 bits, their master weights.
  at::Tensor updated;
};

void run_fused_kernels(ShardStore& store, const std::vector<bool>& used,
                       const std::vector<Fields>& settings) {
  std::vector<std::vector<Slice>> slices(settings.size());
  std::vector<std::pair<at::Tensor, at::Tensor>> strided;
  EditBatch edits;
  for (std::size_t index = 0; index < used.size(); ++index) {
    ManagedParam& param = store.params()[index];
    if (!used[index] || param.pieces.empty()) {
      continue;
    }
    const at::Tensor whole = store.level() < 3 ? contiguous(param.parameter) : at::Tensor();
    if (whole.defined() && !whole.is_same(param.parameter)) {
      strided.emplace_back(param.parameter, whole);
    }
    for (Piece& piece : param.pieces) {
      const at::Tensor weights =
          whole.defined() ? part_of(whole, {0, whole.numel()}, piece.range) : piece.weights;
      const auto master = piece.state.extract(kMasterWeights);
      const at::Tensor updated = contiguous_as(master ? master.mapped().toTensor() : weights,
                                               piece.gradient.scalar_type());
      if (master) {
        // Where the weights are no longer the rounded master, something has edited them.
        edits.add(updated, weights);
      }
      updated.mutable_grad() = piece.gradient;
      slices[*param.group].push_back({&piece, weights, updated});
    }
  }
  edits.finish();

  const std::unique_ptr<LocalOptimizer> kernels =
      make_fused_optimizer(store.optimizer().view->kind(), {});
  std::vector<Fields> states;
  for (std::size_t group = 0; group < slices.size(); ++group) {
    kernels->add_group(c10::fmap(slices[group], [](const Slice& each) { return each.updated; }));
    kernels->set_settings(group, settings[group]);
    for (const Slice& slice : slices[group]) {
      states.push_back(std::move(slice.piece->state));
    }
  }
  kernels->set_states(std::move(states));
  kernels->step();

  CopyBatch copies;
  states = kernels->states();
  for (auto state = states.begin(); const std::vector<Slice>& group : slices) {
    for (const auto& [piece, weights, updated] : group) {
      piece->state = std::move(*state++);
      updated.mutable_grad().reset();
      if (updated.dtype() != weights.dtype()) {
        piece->state[kMasterWeights] = updated;
        copies.add(weights, updated);
      }
    }
  }
  copies.finish();
  for (const auto& [parameter, whole] : strided) {
    copy_values(parameter, whole);
  }
}

/// The optimizer skips the parameters that have no gradient, which are those of other ranks too.
void run_optimizer(ShardStore& store, const std::vector<bool>& used) {
  const auto drop_gradients = c10::make_scope_exit([&] {
    for (const at::Tensor& parameter : store.parameters()) {
      parameter.mutable_grad().reset();
    }
  });
  for (std::size_t index = 0; index < used.size(); ++index) {
    const ManagedParam& param = store.params()[index];
    const at::Tensor& parameter = param.parameter;
    if (used[index] && !param.pieces.empty()) {
      const at::Tensor gradient = flat_view(param.pieces.front().gradient, 0, parameter.sizes());
      // A copy for an unknown optimizer, which may keep it.
      const bool is_shared = store.optimizer().kind == PlainOptimizer::Kind::PerTensor;
      parameter.mutable_grad() =
          fitted(is_shared ? gradient : contiguous_copy(gradient), parameter);
    }
  }
  store.push_states();
  store.optimizer().step();
}

}  // namespace

void update_pieces(ShardStore& store, Units* units, const std::vector<bool>& used,
                   const std::vector<Fields>& settings) {
  const Span span(Activity::Update, "update");
  const c10::NoGradGuard no_grad;
  if (store.is_fused()) {
    run_fused_kernels(store, used, settings);
  } else if (units != nullptr) {
    units->with_own_parameters([&] { run_optimizer(store, used); });
  } else {
    run_optimizer(store, used);
  }
  for (std::size_t index = 0; index < used.size(); ++index) {
    if (used[index]) {
      bump_version(store.parameters()[index]);
    }
  }
  clear_autocast_cache();
}

}  // namespace isograd::elastic

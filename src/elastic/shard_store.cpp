#include "elastic/shard_store.h"

#include <ATen/ops/zeros.h>
#include <isograd/error.h>

#include <algorithm>
#include <unordered_map>

#include "base/text.h"
#include "comm/operation.h"
#include "device/streams.h"
#include "device/tensors.h"
#include "gradients/param_layout.h"
#include "sharding/aliasing.h"
#include "sharding/fields.h"
#include "sharding/partitioner.h"
#include "sharding/unit_source.h"

namespace isograd::elastic {
namespace {

void refuse_unless_plain(const at::Tensor& parameter, const std::string& name) {
  const ParamLayout layout = layout_of(parameter);
  if (layout.pipeline || layout.split) {
    throw UsageError(
        text("ElasticTrainer does not take ",
             layout.pipeline ? "a pipeline" : "a tensor-parallel model", ", but ", name,
             " belongs to one. Give it the whole model, with sharding 3 if it is large."));
  }
  if (layout.weights || !layout.reducers.empty() || !layout.states.empty()) {
    throw UsageError(text("ElasticTrainer needs a plain model and optimizer, but ", name,
                          " is sharded or wrapped already. Its `sharding` does that."));
  }
  if (parameter.is_meta() || is_lazy(parameter.device())) {
    throw UsageError(text("ElasticTrainer needs parameters with memory, but ", name, " is on ",
                          parameter.device(), ". Build the model on the CPU or a GPU."));
  }
  check_writable("ElasticTrainer", parameter);
  if (!parameter.is_non_overlapping_and_dense()) {
    throw UsageError(text("The elements of ", name,
                          " have gaps between them. Give ElasticTrainer a contiguous copy."));
  }
}

ParameterSnapshot plain_parameters_of(const Model& model) {
  const std::vector<at::Tensor> tensors = model.tensors().parameters;
  const std::vector<std::string> names = model.names().parameters;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    refuse_unless_plain(tensors[index], names[index]);
  }
  ParameterSnapshot snapshot(model);
  if (const auto aliases =
          find_aliases(snapshot.parameters(), [](std::size_t, std::size_t) { return true; })) {
    throw UsageError(
        text(snapshot.name(aliases->first), " and ", snapshot.name(aliases->second),
             " share memory, which two ranks cannot update in turn. To tie weights, use "
             "one parameter in both places, and transpose it in forward if need be."));
  }
  return snapshot;
}

}  // namespace

Piece& ManagedParam::piece_with(Range range) {
  const auto found = std::ranges::find_if(
      pieces, [&](const Piece& piece) { return contains(piece.range, range); });
  TORCH_INTERNAL_ASSERT(found != pieces.end(), "This rank lacks a range of ", name);
  return *found;
}

at::TensorOptions ManagedParam::gradient_options() const {
  return at::device(parameter.device()).dtype(widened(parameter.scalar_type()));
}

std::vector<Fields> settings_of(const std::vector<Optimizer::ParamGroup>& groups) {
  return c10::fmap(groups, [](const Optimizer::ParamGroup& group) { return group.settings; });
}

at::Tensor part_of(const at::Tensor& whole, Range outer, Range inner) {
  return flat_view(whole, inner.begin - outer.begin, {inner.size});
}

ShardStore::ShardStore(const Model& model, PlainOptimizer optimizer, int level)
    : snapshot_(plain_parameters_of(model)),
      optimizer_(std::move(optimizer)),
      level_(level),
      first_groups_(optimizer_.view->groups()) {
  if (level < 0 || level > 3) {
    throw UsageError(text("ElasticTrainer got a sharding of ", level, ", but takes 0, 1, 2 or 3."));
  }
  const std::string kind = optimizer_.view->kind();
  if (kind == "LBFGS" || kind == "SparseAdam") {
    throw UsageError(text("ElasticTrainer cannot run ", kind, ", which needs ",
                          kind == "LBFGS" ? "a closure" : "sparse gradients",
                          ". Use Adam, or DistributedDataParallel."));
  }
  if (level > 0 && optimizer_.kind == PlainOptimizer::Kind::Unknown) {
    throw UsageError(
        text("ElasticTrainer shards only torch's own optimizers, with no hooks, since "
             "others may need all parameters at once. Give this ",
             kind, " a sharding of 0."));
  }
  std::unordered_map<TensorId, std::size_t> indices;
  for (const at::Tensor& parameter : parameters()) {
    indices[id_of(parameter)] = params_.size();
    params_.push_back({.parameter = parameter,
                       .name = snapshot_.name(params_.size()),
                       .was_frozen = !parameter.requires_grad()});
  }
  for (std::size_t group = 0; group < first_groups_.size(); ++group) {
    for (const at::Tensor& parameter : first_groups_[group].parameters) {
      const auto found = indices.find(id_of(parameter));
      if (found == indices.end()) {
        throw UsageError(text("The optimizer has a parameter of shape ", parameter.sizes(),
                              " that is not in the model. Give ElasticTrainer a module that holds "
                              "all of them."));
      }
      params_[found->second].group = group;
      state_order_.push_back(found->second);
    }
  }
}

std::vector<std::string> ShardStore::describe() const {
  std::vector<std::string> lines{text("a sharding of ", level_),
                                 text("the optimizer ", optimizer_.view->kind())};
  for (const ManagedParam& param : params_) {
    const at::Tensor& parameter = param.parameter;
    lines.push_back(text(param.name, " as ", name_of(parameter.scalar_type()), " ",
                         parameter.sizes(), " on ", parameter.device().type(),
                         param.was_frozen ? ", frozen" : "",
                         param.group ? text(", in group ", *param.group) : ", in no group"));
  }
  for (std::size_t group = 0; group < first_groups_.size(); ++group) {
    for (const auto& [name, value] : first_groups_[group].settings) {
      lines.push_back(text(name, "=", isograd::describe(value), " in group ", group));
    }
  }
  return lines;
}

std::vector<Fields> ShardStore::checked_settings(const Model& model) const {
  const auto is_sharded = [](const at::Tensor& each) { return UnitMember::of(each) != nullptr; };
  if (!snapshot_.matches(model.tensors().parameters) ||
      (level_ == 3 && !std::ranges::all_of(parameters(), is_sharded))) {
    throw UsageError(
        "The model's parameters have been replaced, resized or converted since the ElasticTrainer "
        "was made. Do that before making it, so that a process that joins has the same model.");
  }
  const std::vector<Optimizer::ParamGroup> groups = optimizer_.view->groups();
  if (!std::ranges::equal(groups, first_groups_, [](const auto& now, const auto& first) {
        return std::ranges::equal(now.parameters, first.parameters, {}, id_of, id_of);
      })) {
    throw UsageError(
        "The optimizer's groups have other parameters than when the ElasticTrainer was made. Give "
        "it all from the start, and freeze those that are to wait.");
  }
  return settings_of(groups);
}

void ShardStore::lay_out(int rank, std::span<const std::string> hosts) {
  rank_ = rank;
  backups_ = choose_backups(hosts);
  // Other kernels may round a range differently from the whole tensor.
  Partitioner partitioner(size(),
                          is_fused() ? Partitioner::Cut::Slices : Partitioner::Cut::WholeTensors);
  for (ManagedParam& param : params_) {
    const bool trains = param.group && !param.was_frozen;
    param.spec = partitioner.assign(
        param.parameter.numel(), trains ? Partitioner::Use::Trainable : Partitioner::Use::Frozen);
  }
}

std::vector<Range> ShardStore::ranges_of(const ManagedParam& param, int rank) const {
  const ShardSpec& spec = param.spec;
  if (spec.count == 0) {
    return {};
  }
  if (level_ == 0) {
    return {{0, spec.count}};
  }
  std::vector<Range> ranges;
  for (int owner = spec.first; spec.is_owner(owner); ++owner) {
    if (owner == rank || backups_[owner] == rank) {
      ranges.push_back(spec.range(owner));
    }
  }
  return ranges;
}

void ShardStore::take_whole(std::vector<Fields> states) {
  for (ManagedParam& param : params_) {
    if (const std::int64_t count = param.parameter.numel(); count > 0) {
      param.pieces = {{.range = {0, count},
                       .weights = level_ == 3 ? flat_view(contiguous(param.parameter), 0, {count})
                                              : at::Tensor()}};
    }
  }
  for (std::size_t place = 0; place < state_order_.size(); ++place) {
    ManagedParam& param = params_[state_order_[place]];
    for (Piece& piece : param.pieces) {
      piece.state = as_piece_state(param, std::move(states[place]));
    }
  }
  optimizer_.view->set_states(std::vector<Fields>(state_order_.size()));
}

void ShardStore::make_blank() {
  is_pushed_ = false;
  for (ManagedParam& param : params_) {
    param.pieces.clear();
    if (const Range own = param.spec.range(rank_); own.size > 0) {
      param.pieces.push_back(
          {own, level_ == 3 ? at::zeros({own.size}, param.parameter.options()) : at::Tensor()});
    }
  }
}

Fields ShardStore::as_piece_state(const ManagedParam& param, Fields state) const {
  const at::ScalarType dtype = param.parameter.scalar_type();
  if (!is_fused() || widened(dtype) == dtype) {
    state.erase(kMasterWeights);
  }
  for (auto& [name, value] : state) {
    if (value.isTensor() && is_range_field(name)) {
      const at::Tensor moved = value.toTensor().detach().to(param.parameter.device());
      value = flat_view(contiguous_as(moved, widened(dtype)), 0, {moved.numel()});
    }
  }
  return state;
}

void ShardStore::pull_states() {
  if (!is_pushed_) {
    return;
  }
  std::vector<Fields> states = optimizer_.view->states();
  for (std::size_t place = 0; place < state_order_.size(); ++place) {
    for (Piece& piece : params_[state_order_[place]].pieces) {
      piece.state = std::move(states[place]);
    }
  }
  is_pushed_ = false;
}

void ShardStore::push_states() {
  if (is_fused() || is_pushed_) {
    return;
  }
  optimizer_.view->set_states(c10::fmap(state_order_, [&](std::size_t index) {
    const std::vector<Piece>& pieces = params_[index].pieces;
    return pieces.empty() ? Fields() : pieces.front().state;
  }));
  for (ManagedParam& param : params_) {
    for (Piece& piece : param.pieces) {
      piece.state.clear();
    }
  }
  is_pushed_ = true;
}

}  // namespace isograd::elastic

#include "elastic/units.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <isograd/error.h>

#include <algorithm>
#include <cstring>
#include <unordered_map>

#include "base/text.h"
#include "comm/transients.h"
#include "compat/autocast.h"
#include "compat/autograd.h"
#include "compat/transforms.h"

namespace isograd::elastic {
namespace {

constexpr const char* kTrainerEnded =
    "These weights were sharded by an ElasticTrainer that has ended. Keep the trainer for as long "
    "as the model is in use, or load a checkpoint into a new model.";

std::uint64_t checksum_of(const std::vector<at::Tensor>& weights) {
  std::uint64_t sum = 0;
  for (const at::Tensor& each : weights) {
    sum = c10::hash_combine(sum, checksum_in_place(each));
  }
  return sum;
}

}  // namespace

struct Units::Anchor final : ShardedStorage, UnitMember {
  [[nodiscard]] const FlatShards& shards() const override { return division; }
  [[nodiscard]] at::ScalarType dtype() const override { return type; }
  [[nodiscard]] const at::Tensor& own() const override {
    if (!range.defined()) {
      throw UsageError("The ElasticTrainer of these weights has lost them, or has ended.");
    }
    return range;
  }
  [[nodiscard]] const at::Tensor& own_to_write() const override {
    if (const auto owner = units.lock(); !owner || !owner->is_writable_) {
      throw UsageError("An ElasticTrainer keeps these weights. Load into the trainer instead.");
    }
    return own();
  }
  [[nodiscard]] UnitMember::Unit home() const override {
    if (units.expired()) {
      throw UsageError(kTrainerEnded);
    }
    return {units.lock(), unit};
  }
  // An edit to the copy would be lost, and LibTorch refuses any to an inference tensor.
  [[nodiscard]] at::Tensor lend(const at::Tensor& entry) const override {
    const c10::InferenceMode read_only;
    return entry.clone();
  }

  std::weak_ptr<Units> units;
  std::size_t unit = 0;
  at::ScalarType type = at::kFloat;
  FlatShards division;
  at::Tensor range;
};

std::string describe_edit_in_step(const std::string& name) {
  return text("loss_of has changed ", name,
              ", so the result would depend on which rank ran which micro-batch. Change weights "
              "between steps, in the same way on every rank.");
}

Units::Units(ShardStore& store, const Model& model, std::vector<UnitSpec> listed, const void* root,
             Fetch fetch, Rethrow rethrow)
    : store_(&store), fetch_(std::move(fetch)), rethrow_(rethrow) {
  listed.push_back({root, {""}});
  std::unordered_map<TensorId, std::size_t> indices;
  for (const at::Tensor& parameter : store.parameters()) {
    indices.emplace(id_of(parameter), indices.size());
  }
  for (const auto& [module, names] : units_of(model, listed, SharedParameters::MoveOut)) {
    root_ = module.path.empty() ? units_.size() : root_;
    units_.push_back({module.identity, module.name,
                      c10::fmap(module.parameters,
                                [&](const at::Tensor& each) { return indices.at(id_of(each)); })});
  }
}

std::vector<std::string> Units::describe() const {
  return c10::fmap(units_, [](const Unit& unit) { return text(unit.name, " as a unit"); });
}

void Units::seal() {
  anchors_.resize(store_->params().size());
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    for (const std::size_t index : units_[unit].params) {
      const auto& [parameter, name] =
          std::tie(store_->params()[index].parameter, store_->params()[index].name);
      const auto anchor = anchors_[index] = std::make_shared<Anchor>();
      anchor->units = std::static_pointer_cast<Units>(shared_from_this());
      anchor->unit = unit;
      anchor->type = parameter.scalar_type();
      const c10::Storage storage = sealed_storage(
          parameter.nbytes(), parameter.device(), anchor,
          text("The parameter ", name, " is sharded, and has been released. It can be used while ",
               units_[unit].name, " is called, or under `gathered`."));
      parameter.set_data(
          strided_tensor_on(storage, parameter.options(), parameter.sizes(), parameter.strides()));
    }
  }
}

void Units::publish(const std::shared_ptr<Communicator>& comm) {
  for (std::size_t index = 0; index < anchors_.size(); ++index) {
    ManagedParam& param = store_->params()[index];
    const Range own = param.spec.range(store_->rank());
    anchors_[index]->division = {comm, param.spec};
    anchors_[index]->range =
        own.size > 0 ? param.piece_with(own).weights : at::empty({0}, param.parameter.options());
  }
}

void Units::withdraw() {
  for (const std::shared_ptr<Anchor>& anchor : anchors_) {
    anchor->range.reset();
  }
}

void Units::detach() {
  const std::scoped_lock lock(mutex_);
  withdraw();
  store_ = nullptr;
  fetch_ = nullptr;
}

std::vector<at::Tensor> Units::allocate(std::size_t unit) const {
  return c10::fmap(units_[unit].params, [&](std::size_t index) {
    const at::Tensor& parameter = store_->parameters()[index];
    return at::empty(parameter.sizes(), parameter.options());
  });
}

void Units::serve(const CallScope& scope, std::size_t unit,
                  const std::vector<at::Tensor>& outputs) const {
  ShardBatcher batcher;
  for (std::size_t place = 0; const std::size_t index : units_.at(unit).params) {
    const Anchor& anchor = *anchors_[index];
    batcher.add(
        anchor.type, anchor.own().device(),
        {anchor.division.spec, outputs.empty() ? at::Tensor() : outputs[place], anchor.own()});
    ++place;
  }
  for (const ShardBatch& batch : batcher.all()) {
    all_gather_coalesced(scope, batch);
  }
}

void Units::begin_step() {
  const std::scoped_lock lock(mutex_);
  is_in_step_ = true;
  edited_in_step_.reset();
  if (root_) {
    unshard(*root_);
    holds_root_ = true;
  }
}

void Units::end_step() {
  const std::scoped_lock lock(mutex_);
  end_backward_uses([](const BackwardUse&) { return true; });
  if (std::exchange(holds_root_, false)) {
    reshard(*root_);
  }
  is_in_step_ = false;
}

void Units::end_pass() {
  const std::scoped_lock lock(mutex_);
  end_backward_uses([](const BackwardUse&) { return true; });
  if (const auto name = std::exchange(edited_in_step_, std::nullopt)) {
    throw UsageError(describe_edit_in_step(*name));
  }
}

bool Units::is_in_use() {
  const std::scoped_lock lock(mutex_);
  end_backward_uses([](const BackwardUse&) { return true; });
  return std::ranges::any_of(units_, [](const Unit& unit) { return unit.users > 0; });
}

UnitSource::Visit Units::enter(std::size_t unit, Purpose /*purpose*/) {
  const std::scoped_lock lock(mutex_);
  unshard(unit);
  return {.unit = unit, .first_node = next_node_number()};
}

void Units::leave(const Visit& visit, std::span<const at::Tensor> outputs, WeightChanges changes) {
  const std::scoped_lock lock(mutex_);
  const TransformsOff plain;
  const auto release = c10::make_scope_exit([&] { reshard(visit.unit); });
  watch_outputs(visit, outputs, rethrow_);
  if (store_ != nullptr && changes != WeightChanges::Discard) {
    is_in_step_ ? look_for_edits(units_[visit.unit]) : keep_edits(units_[visit.unit]);
  }
}

at::Tensor Units::install(const ManagedParam& param, const at::Tensor& whole) const {
  const at::Tensor& parameter = param.parameter;
  at::Tensor weights = flat_view(whole, 0, parameter.sizes());
  if (!parameter.is_contiguous()) {
    weights = at::empty_strided(parameter.sizes(), parameter.strides(), parameter.options());
    copy_values(weights, flat_view(whole, 0, parameter.sizes()));
  }
  unseal(parameter.storage(), weights.storage());
  return weights;
}

void Units::unshard(std::size_t unit) {
  if (store_ == nullptr) {
    throw UsageError(kTrainerEnded);
  }
  const c10::InferenceMode ordinary(false);
  const c10::NoGradGuard no_grad;
  const TransformsOff plain;
  Unit& used = units_[unit];
  const c10::Device device = store_->device();
  if (used.users == 0) {
    const std::vector<at::Tensor> outputs = fetch_(unit);
    note_transients(outputs);
    for (std::size_t place = 0; place < outputs.size(); ++place) {
      used.weights.push_back(install(store_->params()[used.params[place]], outputs[place]));
    }
    used.stream = has_streams(device) ? std::optional(current_stream(device)) : std::nullopt;
    used.checksum = is_in_step_ ? 0 : checksum_of(used.weights);
  } else if (used.stream && *used.stream != current_stream(device)) {
    wait_stream(current_stream(device), *used.stream, Safeguard::Result);
    std::ranges::for_each(used.weights, [](const at::Tensor& each) { record_stream(each); });
  }
  ++used.users;
}

void Units::reshard(std::size_t unit) {
  Unit& used = units_[unit];
  if (--used.users > 0) {
    return;
  }
  clear_autocast_cache();
  for (const std::size_t index : store_ != nullptr ? used.params : std::vector<std::size_t>()) {
    isograd::seal(store_->parameters()[index].storage());
  }
  used.weights.clear();
}

void Units::keep_edits(Unit& unit) {
  const c10::InferenceMode ordinary(false);
  const std::uint64_t now = checksum_of(unit.weights);
  if (std::exchange(unit.checksum, now) == now) {
    return;
  }
  edits_ = c10::hash_combine(edits_, now);
  for (std::size_t place = 0; place < unit.params.size(); ++place) {
    const at::Tensor whole = contiguous(unit.weights[place]);
    for (const Piece& piece : store_->params()[unit.params[place]].pieces) {
      copy_values(piece.weights, part_of(whole, {0, whole.numel()}, piece.range));
    }
  }
}

// The version counters miss edits through `.data`. On a device this would wait for the device.
void Units::look_for_edits(const Unit& unit) {
  for (std::size_t place = 0; place < unit.params.size(); ++place) {
    const at::Tensor& whole = unit.weights[place];
    const Anchor& anchor = *anchors_[unit.params[place]];
    if (whole.is_cpu() && whole.is_contiguous() && anchor.range.numel() > 0 &&
        std::memcmp(part_of(whole, {0, whole.numel()}, anchor.division.own()).const_data_ptr(),
                    anchor.range.const_data_ptr(), anchor.range.nbytes()) != 0) {
      edited_in_step_ = store_->params()[unit.params[place]].name;
    }
  }
}

void Units::with_own_parameters(c10::function_ref<void()> update) {
  std::vector<std::pair<ManagedParam*, at::Tensor>> installed;
  const auto seal_again = c10::make_scope_exit([&] {
    for (const auto& [param, weights] : installed) {
      isograd::seal(param->parameter.storage());
    }
  });
  for (ManagedParam& param : store_->params()) {
    for (const Piece& piece : param.pieces) {
      installed.emplace_back(&param, install(param, piece.weights));
    }
  }
  update();
  for (const auto& [param, weights] : installed) {
    if (!weights.is_contiguous()) {
      copy_values(flat_view(param->pieces.front().weights, 0, weights.sizes()), weights);
    }
  }
}

}  // namespace isograd::elastic

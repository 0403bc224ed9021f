#include "sharding/whole_states.h"

#include <ATen/ops/empty.h>
#include <isograd/error.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include "base/text.h"
#include "comm/agreement.h"
#include "device/tensors.h"

namespace isograd {
namespace {

bool is_range(const c10::IValue& value, const ShardSpec& spec) {
  return spec.owners() > 1 && value.isTensor() && value.toTensor().dim() > 0;
}

/// A tuple of (index, name, value) tuples, in LibTorch's own format.
std::string encode(const std::vector<Fields>& states) {
  std::vector<c10::IValue> items;
  for (std::size_t index = 0; index < states.size(); ++index) {
    for (const auto& [name, value] : states[index]) {
      items.emplace_back(c10::ivalue::Tuple::create(
          static_cast<std::int64_t>(index), name,
          value.isTensor() ? c10::IValue(value.toTensor().detach().cpu()) : value));
    }
  }
  const std::vector<char> bytes = torch::jit::pickle_save(c10::ivalue::Tuple::create(items));
  return {bytes.begin(), bytes.end()};
}

}  // namespace

std::vector<Fields> gather_states(ShardedOptimizerImpl& impl, std::optional<int> recipient) {
  const GroupInfo& info = impl.comm()->info();
  check_rank("consolidate_state_dict", info, recipient.value_or(0));
  impl.follow_groups();
  const std::string own = encode(impl.states());
  const bool receives = recipient.value_or(info.rank) == info.rank;
  std::vector<Fields> states(receives ? impl.shards().size() : 0);

  const auto take = [&](const std::string& bytes, int rank) {
    const c10::IValue items = torch::jit::pickle_load({bytes.begin(), bytes.end()});
    for (const c10::IValue& item : items.toTupleRef().elements()) {
      const auto& parts = item.toTupleRef().elements();
      const ParamShard& shard = impl.shards().at(parts[0].toInt());
      const ShardSpec spec = shard.shards().spec;
      c10::IValue& field = states[parts[0].toInt()][parts[1].toStringRef()];
      if (!is_range(parts[2], spec)) {
        field = parts[2];
        continue;
      }
      const at::Tensor& range = parts[2].toTensor();
      if (field.isNone()) {
        field = at::empty(shard.parameter().sizes(), range.options());
      }
      const auto [begin, size] = spec.range(rank);
      flat_view(field.toTensor(), begin, {size}).copy_(range);
    }
  };
  impl.comm()->run("consolidate_state_dict", [&](const CallScope& scope) {
    for (int rank = 0; rank < info.size(); ++rank) {
      const std::string bytes = broadcast_text(scope, rank == info.rank ? own : "", rank);
      if (receives) {
        take(bytes, rank);
      }
    }
  });
  return states;
}

void set_whole_states(ShardedOptimizerImpl& impl, std::vector<Fields> states) {
  const std::vector<at::Tensor> parameters = impl.parameters();
  if (states.size() != parameters.size()) {
    throw UsageError(text("The state is that of ", states.size(),
                          " parameters, but the optimizer has ", parameters.size(), "."));
  }
  const int rank = impl.comm()->info().rank;
  for (std::size_t index = 0; index < states.size(); ++index) {
    const ShardSpec spec = impl.shards()[index].shards().spec;
    for (auto& [name, value] : states[index]) {
      if (is_range(value, spec) && value.toTensor().sizes() != parameters[index].sizes()) {
        throw UsageError(text("The ", name, " of parameter ", index, " has the sizes ",
                              value.toTensor().sizes(), ", but the parameter has ",
                              parameters[index].sizes(), "."));
      }
      if (value.isTensor() && spec.is_owner(rank)) {
        const at::Tensor whole = value.toTensor().detach();
        const auto [begin, size] = spec.range(rank);
        value =
            (is_range(value, spec) ? whole.reshape({-1}).narrow(0, begin, size) : whole).clone();
      }
    }
    if (!spec.is_owner(rank)) {
      states[index].clear();
    }
  }
  impl.set_states(std::move(states));
}

}  // namespace isograd
